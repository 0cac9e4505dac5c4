"""Reads how the user's tables are built."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from sqlite3 import Connection
from typing import NamedTuple

from tailrace.model.schema import BIGINT, BOOL, TEXT, Column, Kind, Type
from tailrace.sources.sqlite.ddl import default_value, module_of, split_list, words

_ROWID_NAMES = ("rowid", "_rowid_", "oid")
_SHADOWS = {
    "fts5": "config content data docsize idx",
    **dict.fromkeys(("fts3", "fts4"), "content docsize segdir segments stat"),
    **dict.fromkeys(("rtree", "rtree_i32", "geopoly"), "node parent rowid"),
}


class Entry(NamedTuple):
    """A row of sqlite_master."""

    type: str
    name: str
    root: int
    sql: str


class Term(NamedTuple):
    """Part of a unique index: a column, or else an expression."""

    column: str | None
    expression: str
    collation: str


class Unique(NamedTuple):
    terms: tuple[Term, ...]
    condition: str


@dataclass(frozen=True)
class Structure:
    name: str
    sql: str
    root: int
    triggers: tuple[Entry, ...]
    """Oldest first. SQLite fires the newest first."""
    refusal: str = ""
    """Why it cannot be replicated."""
    columns: tuple[Column, ...] = ()
    primary_key: tuple[str, ...] = ()
    rowid: str | None = None
    """A name that reaches the rowid, unless the table has none."""
    primary_index: tuple[Term, ...] = ()
    uniques: tuple[Unique, ...] = ()
    defaults: tuple[tuple[str, str], ...] = ()
    """What OR REPLACE stores in place of NULL in each NOT NULL column."""
    generated: frozenset[str] = frozenset()
    affinities: Mapping[str, str] = field(default_factory=dict)
    """TEXT or NUMERIC. In a column with neither, 1 and '1' are different values."""

    @property
    def signature(self) -> str:
        return hashlib.sha256(repr((self.columns, self.primary_key)).encode()).hexdigest()[:16]


def read_structures(connection: Connection, as_text: Sequence[str], only: str | None = None) -> list[Structure]:
    query = """SELECT tbl_name, type, name, rootpage, coalesce(sql, '') FROM sqlite_master
               WHERE ?1 IS NULL OR tbl_name = ?1 COLLATE NOCASE ORDER BY rowid"""
    groups: dict[bytes, list[Entry]] = {}
    for table, *entry in connection.execute(query, [only]):
        # A trigger keeps its table's name as it was typed, and SQLite ignores only ASCII case.
        groups.setdefault(table.encode().lower(), []).append(Entry(*entry))
    tables = {entry.name: (entry, group) for group in groups.values() for entry in group if entry.type == "table"}
    shadows = {shadow for entry, _ in tables.values() if not entry.root for shadow in _shadows(entry)}
    return [
        _structure(connection, *tables[name], as_text)
        for name in sorted(tables)
        if not name.startswith(("sqlite_", "tailrace_")) and name not in shadows
    ]


def _shadows(virtual: Entry) -> list[str]:
    """The tables that its module keeps for it. One that is told where its content lies keeps none of that."""
    module, arguments = module_of(virtual.sql)
    elsewhere = any(re.match(r"(?i)\s*content\s*=", argument) for argument in arguments)
    kept = (suffix for suffix in _SHADOWS.get(module, "").split() if not (elsewhere and suffix == "content"))
    return [f"{virtual.name}_{suffix}" for suffix in kept]


def _structure(connection: Connection, table: Entry, group: list[Entry], as_text: Sequence[str]) -> Structure:
    name = table.name
    triggers = tuple(entry for entry in group if entry.type == "trigger")
    if not table.root:
        return Structure(name, table.sql, 0, triggers, "is a virtual table, on which SQLite allows no triggers")
    query = 'SELECT name, type, "notnull", dflt_value, pk, hidden FROM pragma_table_xinfo(?) ORDER BY cid'
    facts = connection.execute(query, [name]).fetchall()
    primary_key = tuple(fact[0] for fact in sorted(facts, key=lambda fact: fact[4]) if fact[4])
    uniques, primary_index, has_rowid = _indexes(connection, name, {entry.name: entry.sql for entry in group})
    # A key without an index is the rowid itself.
    alias = primary_key if not primary_index else ()
    taken = {fact[0].lower() for fact in facts}
    rowids = [*alias, *(word for word in _ROWID_NAMES if word not in taken)] if has_rowid else []

    refusal = "hides its rowid behind columns named rowid, _rowid_ and oid" if has_rowid and not rowids else ""
    generated = {fact[0]: place for place, fact in enumerate(facts) if fact[5]}
    if alias and _indexes_computed_rowid(table.sql, alias[0], generated, uniques):
        refusal = f"has a unique index computed from {alias[0]}, so a trigger cannot tell which rows REPLACE deletes"

    def column(column: str, declared: str, required: int) -> Column:
        plain = any(fnmatchcase(f"{name}.{column}".lower(), text.lower().replace("[", "[[]")) for text in as_text)
        return Column(column, TEXT if plain else _logical(declared), not (required or column in alias))

    return Structure(
        name,
        table.sql,
        table.root,
        triggers,
        refusal=refusal,
        columns=tuple(column(*fact[:3]) for fact in facts),
        primary_key=primary_key,
        rowid=next(iter(rowids), None),
        primary_index=primary_index,
        uniques=uniques,
        defaults=tuple((fact[0], default_value(fact[3])) for fact in facts if fact[2] and fact[3]),
        generated=frozenset(generated),
        affinities={fact[0]: affinity for fact in facts if (affinity := _affinity(fact[1].upper()))},
    )


def _indexes(
    connection: Connection, table: str, sql: dict[str, str]
) -> tuple[tuple[Unique, ...], tuple[Term, ...], bool]:
    """The unique indexes, the terms of the primary one, and whether the table has a rowid."""
    uniques = []
    has_rowid = True
    primary: tuple[Term, ...] = ()
    query = 'SELECT name, origin FROM pragma_index_list(?) WHERE "unique" ORDER BY name'
    for index, origin in connection.execute(query, [table]).fetchall():
        query = "SELECT cid, name, coll, key FROM pragma_index_xinfo(?) ORDER BY seqno"
        members = connection.execute(query, [index]).fetchall()
        texts, condition = split_list(sql[index]) if origin == "c" else ([], "")
        terms = tuple(
            Term(column, texts[place] if column is None else "", collation)
            for place, (_, column, collation, in_key) in enumerate(members)
            if in_key
        )
        uniques.append(Unique(terms, condition))
        if origin == "pk":
            primary = terms
            has_rowid = members[-1][0] == -1
    return tuple(uniques), primary, has_rowid


def _indexes_computed_rowid(sql: str, rowid: str, generated: dict[str, int], uniques: Sequence[Unique]) -> bool:
    """A BEFORE trigger does not know the rowid that SQLite is about to choose."""
    definitions = split_list(sql)[0] if generated else []
    computed = {rowid.lower()}
    for _ in generated:
        computed |= {name.lower() for name, place in generated.items() if words(definitions[place]) & computed}
    return any(
        words(term.expression) & computed or (term.column in generated and term.column.lower() in computed)
        for unique in uniques
        if rowid not in (term.column for term in unique.terms)
        for term in unique.terms
    )


def _affinity(declared: str) -> str | None:
    if "INT" not in declared and re.search("CHAR|CLOB|TEXT", declared):
        return "TEXT"
    return "NUMERIC" if "INT" in declared or not re.search("BLOB|^ANY$|^$", declared) else None


def _logical(declared: str) -> Type:
    """SQLite's own rules come first, in its own order. It enforces no length, and has no dates or times."""
    declared = declared.upper()
    for pattern, type_ in (
        ("INT", BIGINT),
        ("CHAR|CLOB|TEXT", TEXT),
        ("BLOB", Type(Kind.BINARY)),
        ("REAL|FLOA|DOUB", Type(Kind.FLOAT, 64)),
        ("^BOOL", BOOL),
    ):
        if re.search(pattern, declared):
            return type_
    match = re.fullmatch(r"(?:DEC|DECIMAL|NUMERIC|NUMBER)\s*(?:\(\s*([1-9]\d*)\s*(?:,\s*(\d+)\s*)?\))?", declared)
    if not match:
        return TEXT
    return Type(Kind.DECIMAL, int(match[1]), int(match[2] or 0)) if match[1] else Type(Kind.DECIMAL)
