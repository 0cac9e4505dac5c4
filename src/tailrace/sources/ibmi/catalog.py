"""Physical files and their journaling, from the QSYS2 views."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

from tailrace.formats.mainframe import ebcdic
from tailrace.model.schema import BIGINT, TEXT, Column, Table, TableName
from tailrace.sources.ibmi import IbmiOptions
from tailrace.sources.ibmi.dds_keys import unique_keys
from tailrace.sources.ibmi.fields import FIXED_STRINGS, VARYING_STRINGS, Field
from tailrace.sources.ibmi.session import Row, Session, marks

RRN = "_rrn"
"""The key of a table whose journal has no before images."""
MEMBER = "_member"

COLUMN_FACTS = (
    *("COLUMN_NAME", "DATA_TYPE", "ORDINAL_POSITION", "BUFFER_POSITION", "BUFFER_LENGTH", "LENGTH", "NUMERIC_SCALE"),
    *("CCSID", "DATE_FORMAT", "TIME_FORMAT", "IS_NULLABLE", "HAS_FLDPROC"),
)


class Name(NamedTuple):
    """An object's system name."""

    library: str
    name: str

    def __str__(self) -> str:
        return f"{self.library}/{self.name}"


@dataclass(frozen=True)
class Settings:
    """Of a journal."""

    active: bool
    minimized: bool
    cached: bool
    deletes_receivers: bool


@dataclass(frozen=True)
class File:
    name: TableName
    system: Name
    fields: tuple[Field, ...]
    primary_key: tuple[str, ...] = ()
    altered: str = ""
    journal: Name | None = None
    both: bool = True
    settings: Settings | None = None
    filtered: bool = False
    """A row permission may hide rows from SELECT."""
    by_member: bool = False
    """The task lists it under `members`."""

    @property
    def is_cached(self) -> bool:
        return bool(self.settings and self.settings.cached)

    @property
    def object(self) -> str:
        """How journal entries name it."""
        return self.system.name.ljust(10) + self.system.library.ljust(10)

    @cached_property
    def length(self) -> int:
        return max((field.offset + field.size for field in self.fields), default=0)

    @cached_property
    def table(self) -> Table:
        columns = [Column(f.name, f.type, f.nullable or f.policy == "null") for f in self.fields]
        key = self.primary_key if self.both else (RRN,)
        if not self.both:
            columns.append(Column(RRN, BIGINT, False))
        if self.by_member:
            columns.append(Column(MEMBER, TEXT, False))
            key = (*key, MEMBER) if key else ()
        sound = self.settings and [self.settings.active, self.settings.minimized, self.settings.cached]
        layout = [(f.name, f.data_type, f.offset, f.size, f.digits, f.scale, f.ccsid, f.format) for f in self.fields]
        policies = [f.policy for f in self.fields]
        hidden = [self.filtered, *(f.name for f in self.fields if f.masked)]
        return Table(
            id=str(self.system),
            name=self.name,
            columns=tuple(columns),
            key=key,
            primary_key=key,
            whole_before=self.both,
            inexact=not self.both,
            signature=hashlib.sha256(repr((layout, self.both, policies)).encode()).hexdigest()[:16],
            fingerprint={
                "altered": self.altered,
                "journal": str(self.journal or ""),
                "settings": sound,
                "hidden": hidden,
            },
        )


def _clean(rows: Sequence[Row]) -> Iterator[tuple[Any, ...]]:
    """The views pad some names."""
    return (tuple(value.rstrip() if isinstance(value, str) else value for value in row) for row in rows)


def field_of(facts: Mapping[str, Any]) -> Field:
    data_type = facts["DATA_TYPE"].rstrip()
    return Field(
        name=facts["COLUMN_NAME"],
        data_type=data_type,
        ordinal=int(facts["ORDINAL_POSITION"]) - 1,
        offset=int(facts["BUFFER_POSITION"]) - 1,
        size=int(facts["BUFFER_LENGTH"]),
        digits=int(facts["LENGTH"]),
        scale=int(facts["NUMERIC_SCALE"] or 0),
        ccsid=ebcdic.BINARY if "BIN" in data_type else int(facts["CCSID"] or ebcdic.BINARY),
        format=(facts["TIME_FORMAT" if data_type == "TIME" else "DATE_FORMAT"] or "ISO").strip("* "),
        nullable=facts["IS_NULLABLE"] == "Y",
        encoded=facts["HAS_FLDPROC"] == "Y",
    )


def is_meant(pattern: str, table: TableName, field: Field) -> bool:
    """Whether an entry of `ccsids` is for this column."""
    whole = ".".join(["*", "*", *pattern.upper().split(".")][-3:])
    strings = (*FIXED_STRINGS, *VARYING_STRINGS)
    return field.data_type in strings and fnmatchcase(f"{table.schema}.{table.name}.{field.name}".upper(), whole)


def is_listed(pattern: str, table: TableName) -> bool:
    """Whether an entry of `members` is for this file."""
    whole = ".".join(["*", *pattern.upper().split(".")][-2:])
    return fnmatchcase(f"{table.schema}.{table.name}".upper(), whole)


def _with_dds_key(file: File, key: Sequence[str]) -> File:
    """A key is taken only if it is never NULL, and can be read from the journal as a load reads it."""
    usable = {field.name for field in file.fields if field.readable and not (field.nullable or field.masked)}
    if file.primary_key or not set(key) <= usable:
        return file
    return replace(file, primary_key=tuple(key))


def _with_policy(file: File, options: IbmiOptions) -> File:
    fields = []
    for field in file.fields:
        # Replacing a key's value could make two rows one.
        is_replaceable = field.data_type in ("DECIMAL", "NUMERIC") and field.name not in file.primary_key
        fields.append(replace(field, policy=options.bad_numbers) if is_replaceable else field)
    return replace(file, fields=tuple(fields))


def read_files(
    session: Session, libraries: Sequence[str], options: IbmiOptions, only: TableName | None = None
) -> list[File]:
    names = [only.schema] if only else list(dict.fromkeys([*libraries, *map(str.upper, libraries)]))
    where = f"TABLE_SCHEMA IN ({marks(names)})"
    values = list(names)
    if only:
        where += " AND TABLE_NAME = ?"
        values.append(only.name)

    def rows(statement: str) -> Iterator[tuple[Any, ...]]:
        return _clean(session.query(statement.format(where), *values))

    fields = defaultdict(list)
    keys = defaultdict(list)
    tables = list(
        rows(
            "SELECT TABLE_SCHEMA, TABLE_NAME, SYSTEM_TABLE_SCHEMA, SYSTEM_TABLE_NAME, LAST_ALTERED_TIMESTAMP"
            " FROM QSYS2.SYSTABLES WHERE {} AND TABLE_TYPE IN ('T', 'P') AND FILE_TYPE = 'D' ORDER BY 1, 2"
        )
    )
    for schema, name, column in rows(
        "SELECT TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME FROM QSYS2.SYSKEYCST K WHERE {} AND EXISTS (SELECT 1 FROM"
        " QSYS2.SYSCST C WHERE C.CONSTRAINT_SCHEMA = K.CONSTRAINT_SCHEMA AND C.CONSTRAINT_NAME = K.CONSTRAINT_NAME"
        " AND C.CONSTRAINT_TYPE = 'PRIMARY KEY') ORDER BY ORDINAL_POSITION"
    ):
        keys[TableName(schema, name)].append(column)
    # A row permission has no column.
    controls = {
        (schema, name, column or "")
        for schema, name, column in rows(
            "SELECT TABLE_SCHEMA, TABLE_NAME, COLUMN_NAME FROM QSYS2.SYSCONTROLS WHERE {} AND ENABLE = 'Y'"
        )
    }
    for schema, name, *facts in rows(
        f"SELECT TABLE_SCHEMA, TABLE_NAME, {', '.join(COLUMN_FACTS)} FROM QSYS2.SYSCOLUMNS2"
        " WHERE {} ORDER BY ORDINAL_POSITION"
    ):
        table = TableName(schema, name)
        field = field_of(dict(zip(COLUMN_FACTS, facts, strict=True)))
        ccsid = next((ccsid for text, ccsid in options.ccsids.items() if is_meant(text, table, field)), field.ccsid)
        is_masked = (*table, field.name) in controls
        fields[table].append(replace(field, ccsid=ccsid, recoded=ccsid != field.ccsid, masked=is_masked))
    journaled = _journaled(session, sorted({table[2] for table in tables}))
    settings = {journal: _settings(session, journal) for journal in {journal for journal, _ in journaled.values()}}
    keyless = {library for schema, name, library, *_ in tables if not keys[TableName(schema, name)]}
    dds_keys = {library: unique_keys(session, library) for library in sorted(keyless)}
    files = []
    for schema, name, library, system_name, altered in tables:
        table = TableName(schema, name)
        system = Name(library, system_name)
        journal, both = journaled.get(system, (None, True))
        file = File(table, system, tuple(fields[table]), tuple(keys[table]), str(altered), journal, both)
        file = replace(
            file,
            settings=settings[journal] if journal else None,
            filtered=(*table, "") in controls,
            by_member=any(is_listed(pattern, table) for pattern in options.members),
        )
        file = _with_dds_key(file, dds_keys.get(library, {}).get(system_name, ()))
        files.append(_with_policy(file, options))
    return [file for file in files if file.fields]


def _journaled(session: Session, libraries: Sequence[str]) -> dict[Name, tuple[Name, bool]]:
    statement = (
        "SELECT OBJECT_LIBRARY, OBJECT_NAME, JOURNAL_LIBRARY, JOURNAL_NAME, JOURNAL_IMAGES"
        " FROM QSYS2.JOURNALED_OBJECTS WHERE OBJECT_TYPE = '*FILE' AND OBJECT_LIBRARY = ?"
    )
    rows = (row for library in libraries for row in _clean(session.query(statement, library)))
    return {Name(*row[:2]): (Name(*row[2:4]), row[4] == "*BOTH") for row in rows}


def _settings(session: Session, journal: Name) -> Settings | None:
    statement = (
        "SELECT JOURNAL_STATE, MINIMIZE_ESD_FOR_FILES, JOURNAL_CACHE, DELETE_RECEIVER_OPTION"
        " FROM QSYS2.JOURNAL_INFO WHERE JOURNAL_LIBRARY = ? AND JOURNAL_NAME = ?"
    )
    for row in _clean(session.query(statement, *journal)):
        state, minimized, cached, deletes = (str(value).strip("*") for value in row)
        return Settings(state == "ACTIVE", minimized not in ("NO", "NONE", "None"), cached == "YES", deletes == "YES")
    return None
