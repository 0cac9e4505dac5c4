"""Names MySQL's and MariaDB's types for logical ones."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tailrace.drivers.mysql.types import ENGINES, SPATIAL, character_set, family
from tailrace.model.destination import Destination, Mode
from tailrace.model.schema import Column, Kind, Type
from tailrace.targets.mysql.grammar import exact_collation
from tailrace.targets.relational.catalog import StoredColumn
from tailrace.targets.sql.layout import compared
from tailrace.targets.sql.value_limits import standing_in

_WHOLE_INDEX_BYTES = 3072
_INDEX_BYTES = 3040  # What is left after a version's time or a change's number.
_ROW_BYTES = 60_000
_PAGE_BYTES = 8000
_ROOMY_PAGE_BYTES = 7500
_LONG_BYTES = 256
"""A value of a type that can be this long may be kept outside the page."""
_REFERENCE_BYTES = 21
_LONGEST_VARCHAR = 1000
_SHORT_STRING = re.compile(r"(?:var)?(char|binary)\((\d+)\)")
_SINGLE_BYTE = re.compile(r"ascii|binary|latin\d|cp(8|12)\d\d|koi8.|greek|hebrew")
_OWN_FAMILIES = {"mysql": ("json", "vector"), "mariadb": ("uuid", "inet4", "inet6", "vector")}
_SINCE = {
    ("mysql", "vector"): (9, 0),
    ("mariadb", "uuid"): (10, 7),
    ("mariadb", "inet4"): (10, 10),
    ("mariadb", "vector"): (11, 7),
}
"""The first version that has the type, where we support an earlier one."""
_INTEGERS = {8: "tinyint", 16: "smallint", 32: "int", 64: "bigint"}
_LARGE = re.compile(rf"(\w*(text|blob)|json|vector|{'|'.join(SPATIAL)})\b")


def plain(declared: str) -> str:
    """Leaves out what the engines and their versions spell differently and does not matter."""
    if not declared.startswith("tinyint(1)") and "zerofill" not in declared:
        declared = re.sub(r"^(\w*int|year)\(\d+\)", r"\1", declared)
    return re.sub(r" CHARACTER SET utf8 COLLATE utf8_(\w+)$", r" CHARACTER SET utf8mb3 COLLATE utf8mb3_\1", declared)


def is_large(declared: str) -> bool:
    """Such a type is stored outside the row, and so is unfit for a key."""
    return bool(_LARGE.match(declared))


def is_native(type_: Type) -> bool:
    return type_.native is not None and type_.native.engine in ENGINES


def holding(column: StoredColumn, source: Type) -> StoredColumn:
    """MySQL's TIME is an interval, which can hold a time of day."""
    if (source.kind, column.type.kind) != (Kind.TIME, Kind.INTERVAL):
        return standing_in(column, source)
    digits = re.search(r"\((\d)\)", column.declared)
    return replace(column, type=replace(column.type, kind=Kind.TIME, precision=int(digits[1]) if digits else 0))


@dataclass(frozen=True)
class Types:
    """The types that one server has."""

    engine: str
    version: tuple[int, ...]
    collations: frozenset[str]

    @property
    def exact(self) -> str:
        return exact_collation(self.engine)

    def _text(self, name: str) -> str:
        return f"{name} CHARACTER SET utf8mb4 COLLATE {self.exact}"

    def _native(self, type_: Type) -> str | None:
        if not (type_.native and is_native(type_)):
            return None
        if type_.native.engine != self.engine and family(type_) in _OWN_FAMILIES[type_.native.engine]:
            return None
        if self.version < _SINCE.get((self.engine, family(type_)), ()):
            return None
        name = plain(type_.native.name).replace("geomcollection", "geometrycollection")
        name = name.replace("geometrycollection", "geomcollection") if self.engine == "mysql" else name
        if character_set(type_) and name.rpartition(" ")[2] not in self.collations:
            return self._text(name.rpartition(" CHARACTER SET ")[0])
        return name

    def name(self, type_: Type) -> str:
        if native := self._native(type_):
            return native
        size = type_.precision
        scale = type_.scale or 0
        digits = 6 if size is None else size
        fraction = f"({digits})" if digits else ""
        match type_.kind:
            case Kind.BOOL:
                return "tinyint(1)"
            case Kind.INT:
                return next((name for bits, name in _INTEGERS.items() if bits >= (size or 64)), "decimal(65,0)")
            case Kind.FLOAT:
                return "float" if (size or 64) <= 32 else "double"
            case Kind.DECIMAL if size and (wide := max(size - min(scale, 0), scale)) <= 65 and scale <= 30:
                return f"decimal({wide},{max(scale, 0)})"
            case Kind.TEXT if size and size <= _LONGEST_VARCHAR:
                return self._text(f"varchar({size})")
            case Kind.UUID:
                return self._text("varchar(36)")
            case Kind.BINARY:
                return "longblob"
            case Kind.DATE:
                return "date"
            case Kind.TIME if digits <= 6:
                return f"time{fraction}"
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if digits <= 6:
                return f"datetime{fraction}"
        return self._text("longtext")

    def in_table(self, table: Destination, column: Column) -> str:
        """Keys share what an index can hold, and other text makes way if the row would be too wide."""
        name = self.name(column.type)
        if column.name in compared(table) - {"_op"}:
            share = self._key_share(table, column)
            if share is None or _keeps_length(column.type):
                return name
            if column.type.kind is Kind.BINARY:
                return f"varbinary({share})"
            return self._text(f"varchar({share // 4})")
        string = _SHORT_STRING.match(name)
        if string is None:
            return name
        in_row, in_page = _row_widths(self, table.columns)
        if not is_native(column.type):
            return self._text("longtext") if in_row > _ROW_BYTES or in_page > _ROOMY_PAGE_BYTES else name
        if in_page > _PAGE_BYTES and _REFERENCE_BYTES < _width(name) < _LONG_BYTES:
            # Another storage engine took this table, but InnoDB cannot move a short type out of a row's page.
            return ("blob" if string[1] == "binary" else "text") + name[string.end() :]
        return name

    def _key_share(self, table: Destination, column: Column) -> int | None:
        """How many bytes of a key's column an index has room for. None if that is all of them."""
        keys = compared(table) - {"_op"}
        name = self.name(column.type)
        names = [self.name(other.type) for other in table.all_columns if other.name in keys]
        widths = [None if is_large(other) else _width(other) for other in names]
        is_whole_key = is_native(column.type) and len(keys) == len(table.key) and table.mode is Mode.MIRROR
        if None not in widths and sum(filter(None, widths)) <= (_WHOLE_INDEX_BYTES if is_whole_key else _INDEX_BYTES):
            return None
        short = [width for width in widths if width is not None and width <= _INDEX_BYTES // len(widths)]
        share = (_INDEX_BYTES - sum(short)) // max(len(widths) - len(short), 1)
        return None if not is_large(name) and _width(name) <= share else share

    def key_prefixes(self, table: Destination, names: Sequence[str]) -> dict[str, int]:
        """A key that keeps its length is indexed by its start, so two that begin alike for so long cannot be stored."""
        prefixes = {}
        for column in table.all_columns:
            if column.name in names and _keeps_length(column.type) and (share := self._key_share(table, column)):
                name = self.name(column.type)
                room = min(share, _LONG_BYTES - 1) if name.startswith("tiny") else share
                prefixes[column.name] = room // _character_bytes(name)
        return prefixes


@lru_cache(64)
def _row_widths(types: Types, columns: tuple[Column, ...]) -> tuple[int, int]:
    """The most bytes that a row takes, and how many of those must lie in its page."""
    widths = [_width(types.name(column.type)) for column in columns]
    return sum(widths), sum(width if width < _LONG_BYTES else _REFERENCE_BYTES for width in widths)


def _keeps_length(type_: Type) -> bool:
    """Text of another engine that has no stated length is made short enough for an index to hold it whole."""
    if is_native(type_):
        return type_.kind in (Kind.TEXT, Kind.BINARY)
    return type_.kind is Kind.TEXT and bool(type_.precision)


def _character_bytes(declared: str) -> int:
    """Returns the most bytes that one character takes."""
    found = re.search(r" CHARACTER SET (\w+) COLLATE \w+$", declared)
    if not found or _SINGLE_BYTE.fullmatch(found[1]):
        return 1
    return 3 if found[1] == "utf8mb3" else 4


def _width(declared: str) -> int:
    """The most bytes that a value takes within its row."""
    if found := _SHORT_STRING.match(declared):
        return int(found[2]) * _character_bytes(declared)
    return 30 if declared.startswith("decimal") else 12
