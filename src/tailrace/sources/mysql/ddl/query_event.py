"""A statement as the binlog has it, with the settings of the session that sent it."""

from typing import NamedTuple

from tailrace.sources.mysql.events import Type, inflated

_USES_TEMPORARY_TABLE = 4
_SQL_MODE = 1
_CHARSETS = 4
_ALTER_PHASE = 130
_FIXED_SIZES = {0: 4, _SQL_MODE: 8, 3: 4, _CHARSETS: 6, 7: 2, 8: 2, 9: 8, 10: 4, 13: 3, 128: 3, 129: 8, _ALTER_PHASE: 1}
_STRING_COUNTS = {5: 1, 6: 1, 11: 2}
_NO_BACKSLASH_ESCAPES = 1 << 20
_STRICT = 1 << 21 | 1 << 22
_STARTS_OR_ROLLS_BACK = 2 | 8


class Statement(NamedTuple):
    text: bytes
    """It is in the client's character set."""
    database: str
    uses_temporary_table: bool = False
    settings: bytes = b""

    @property
    def client_collation(self) -> int:
        return int.from_bytes(self._setting(_CHARSETS)[:2], "little")

    @property
    def is_strict(self) -> bool:
        """The server would have refused it rather than cut a value to fit."""
        return bool(self._sql_mode & _STRICT)

    @property
    def has_backslash_escapes(self) -> bool:
        return not self._sql_mode & _NO_BACKSLASH_ESCAPES

    @property
    def takes_effect(self) -> bool:
        """With `binlog_alter_two_phase`, MariaDB logs an ALTER as it starts, and again as it commits or fails."""
        return not int.from_bytes(self._setting(_ALTER_PHASE)) & _STARTS_OR_ROLLS_BACK

    @property
    def _sql_mode(self) -> int:
        return int.from_bytes(self._setting(_SQL_MODE), "little")

    def _setting(self, wanted: int) -> bytes:
        """Each has a code and no length, so none can be found beyond the first of an unknown code."""
        data = self.settings
        at = 0
        while at < len(data) and (data[at] in _FIXED_SIZES or data[at] in _STRING_COUNTS):
            code = data[at]
            end = at + 1 + _FIXED_SIZES.get(code, 0)
            for _ in range(_STRING_COUNTS.get(code, 0)):
                end += 1 + data[end]
            if code == wanted:
                return data[at + 1 : end]
            at = end
        return b""


def read_statement(kind: int, flags: int, body: bytes) -> Statement:
    settings_at = 26 if kind == Type.LOAD_QUERY else 13
    database_at = settings_at + int.from_bytes(body[11:13], "little")
    database_end = database_at + body[8]
    text = body[database_end + 1 :]
    return Statement(
        text=inflated(text) if kind == Type.COMPRESSED_QUERY else text,
        database=body[database_at:database_end].decode(errors="replace"),
        uses_temporary_table=bool(flags & _USES_TEMPORARY_TABLE),
        settings=body[settings_at:database_at],
    )
