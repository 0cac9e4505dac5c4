"""How PostgreSQL hashes a row. The connection's settings make its own text of every value the canonical one."""

from collections.abc import Sequence

from tailrace.formats.digests import PLAIN_KINDS, HashGrammar, OwnHash, escaped
from tailrace.model.digests import NULL, SEPARATOR
from tailrace.model.schema import Kind, Type

_MOST_ARGUMENTS = 90
"""A function takes no more than 100, and a much longer chain of operators could overflow the stack."""

_OWN_HASHES = {
    # The hash of a bigint folds its halves into one. A seed is mixed in whole, so the value goes there.
    Kind.INT: "hashint4extended({place}, {value}::bigint)",
    Kind.BOOL: "hashint4extended({place}, {value}::integer)",
    # The hash of a float takes 0 and -0 for the same.
    Kind.FLOAT: "CASE WHEN {value} = 0 THEN hashtextextended({value}::text, {place}) "
    "ELSE hashfloat8extended({value}, {place}) END",
    Kind.UUID: "uuid_hash_extended({value}, {place})",
    # These types have no hash function that SQL can call, or one that folds. An array of them, or of their bytes, has.
    Kind.DATE: "hash_array_extended(ARRAY[{value}], {place})",
    Kind.BINARY: "hash_array_extended(ARRAY[{value}], {place})",
    Kind.TIME: "hash_array_extended(ARRAY[time_send({value})], {place})",
    Kind.TIMESTAMP: "hash_array_extended(ARRAY[timestamp_send({value})], {place})",
    Kind.TIMESTAMPTZ: "hash_array_extended(ARRAY[timestamptz_send({value})], {place})",
}
"""These kinds are hashed as they are stored, since spelling them is most of the cost. All others go as their text."""


class PostgresHashing(HashGrammar):
    fence = "OFFSET 0"

    def cell(self, value: str, type_: Type) -> str:
        text = _text(value, type_)
        return f"coalesce({text if type_.kind in PLAIN_KINDS else escaped(text)}, '{NULL}')"

    def hash(self, cells: Sequence[str]) -> str:
        joined = (f"concat_ws('{SEPARATOR}', {', '.join(group)})" for group in _groups(cells))
        text = f" || '{SEPARATOR}' || ".join(joined)
        return f"('x' || encode(substr(sha256(convert_to({text}, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint"

    def own_hash(self, columns: Sequence[tuple[str, Type]]) -> OwnHash:
        """These functions place rows in hash partitions, so every release has the same. A cell's place seeds it."""
        cells = [_own_cell_hash(value, type_, place) for place, (value, type_) in enumerate(columns, 1)]
        combined = " # ".join(f"({' # '.join(group)})" for group in _groups(cells))
        # Without a last hash, the sum over rows would hardly change when two rows swap a cell.
        of_row = f"hashint4extended(0, {combined})"
        # Text is hashed in the server's encoding, and the hash of this name shows the processor's byte order too.
        forms = " ".join(_form(type_) for _, type_ in columns)
        return OwnHash(of_row, f"hashtextextended(current_setting('server_encoding') || ' {forms}', 0)")


def _text(value: str, type_: Type) -> str:
    is_text = not type_.element and (str(type_) == "text" or str(type_).startswith("character varying"))
    if is_text or type_.kind in PLAIN_KINDS:
        return f'{value}::text COLLATE "C"'
    # A cast to text would trim a character(n), and IS NULL also holds for a composite whose members are all NULL.
    return f'CASE WHEN num_nulls({value}) = 0 THEN concat({value}) COLLATE "C" END'


def _own_cell_hash(value: str, type_: Type, place: int) -> str:
    if type_.kind in _OWN_HASHES:
        hashed = _OWN_HASHES[type_.kind].format(value=value, place=place)
    else:
        hashed = f"hashtextextended({_text(value, type_)}, {place})"
    return f"coalesce({hashed}, {place})"


def _form(type_: Type) -> str:
    """Columns of one form hash alike."""
    if type_.kind is Kind.FLOAT:
        return f"float{type_.precision}"
    return str(type_.kind) if type_.kind in _OWN_HASHES else "text"


def _groups(cells: Sequence[str]) -> list[Sequence[str]]:
    return [cells[start : start + _MOST_ARGUMENTS] for start in range(0, len(cells), _MOST_ARGUMENTS)]
