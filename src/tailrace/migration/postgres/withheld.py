"""Finds the objects that depend on what the task does not bring to the target as it is."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection
from tailrace.migration.contract import Moved
from tailrace.migration.postgres.catalog import FIRST_USER_OID, PG_CLASS, Catalog, Relation
from tailrace.migration.postgres.traits import not_of_an_extension
from tailrace.model.schema import TableName
from tailrace.targets.postgres.types import definitions

Part = tuple[int, int, int]
"""This is an address, and then a column's number, or 0 for the whole object."""

PG_ATTRDEF = 2604
_PG_TYPE = 1247
_PG_PROC = 1255
_PG_TRIGGER = 2620

_DEPENDENCIES = f"""
SELECT classid::bigint, objid::bigint, objsubid, refclassid::bigint, refobjid::bigint, refobjsubid, deptype
FROM pg_depend WHERE objid >= {FIRST_USER_OID} AND refobjid >= {FIRST_USER_OID} AND deptype <> 'e'
"""
_BODIES = f"""
SELECT oid::bigint, prosrc FROM pg_proc WHERE oid >= {FIRST_USER_OID}
AND prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
AND {not_of_an_extension("pg_proc", "pg_proc.oid")}
"""
_NAMES = f"""
SELECT o.catalog::bigint, o.oid::bigint, nspname, name FROM pg_namespace n JOIN (
    SELECT tableoid, oid, relnamespace, relname FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
    UNION ALL SELECT tableoid, oid, pronamespace, proname FROM pg_proc
) o (catalog, oid, namespace, name) ON namespace = n.oid WHERE o.oid >= {FIRST_USER_OID}
"""
_TRIGGERS = """
SELECT oid::bigint, tgrelid::bigint, tgfoid::bigint, replace(encode(tgargs, 'escape'), '\\000', ' ')
FROM pg_trigger WHERE NOT tgisinternal
"""
_TYPE_USERS = f"""
SELECT t.oid::bigint, nspname, typname, json_agg(ARRAY[classid::bigint, objid::bigint, objsubid])
FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace
JOIN pg_depend ON refclassid = t.tableoid AND refobjid IN (t.oid, typarray) AND deptype = 'n'
WHERE t.oid >= {FIRST_USER_OID} AND {not_of_an_extension("pg_type", "t.oid")}
  AND (typtype IN ('d', 'e') OR (SELECT relkind = 'c' FROM pg_class WHERE oid = typrelid))
GROUP BY 1, 2, 3
"""


def copied_tables(catalog: Catalog, tables: Sequence[Moved]) -> dict[TableName, Moved]:
    """A dump cannot be given other names, so only a table that keeps its own can be made from it."""
    copied = {}
    for moved in tables:
        relation = catalog.relations.get(moved.name)
        if relation and str(relation.oid) == moved.table.id and relation.root == relation.name:
            copied[moved.name] = moved
    return copied


def withheld_parts(connection: Connection, catalog: Catalog, tables: Sequence[Moved]) -> dict[Part, str]:
    """Maps each part that must not be copied to the table or column that is the cause."""
    copied = copied_tables(catalog, tables)
    causes: dict[Part, str] = {}
    columns: list[tuple[Relation, str]] = []
    for relation in catalog.relations.values():
        if relation.root in copied:
            intact = _intact_names(catalog.relations[relation.root], copied[relation.root])
            for column in relation.columns:
                if column.name not in intact:
                    causes[PG_CLASS, relation.oid, column.number] = f"{relation.root}.{column.name}"
                    columns.append((relation, column.name))
        elif relation.kind in ("r", "p"):
            causes[PG_CLASS, relation.oid, 0] = str(relation.root)
    if not causes:
        return {}
    bodies = _Bodies(connection)
    causes |= _mentions(connection, bodies, columns)
    followers = _followers(connection)
    names = {(kind, oid, 0): TableName(schema, name) for kind, oid, schema, name in run(connection, _NAMES)}
    type_users = _type_users(connection, bodies, tables)
    withheld: dict[Part, str] = {}
    while causes:
        withheld = _with_dependants(followers, withheld | causes)
        causes = _users(bodies, names, withheld) | _unused_types(type_users, withheld)
    return withheld


def _intact_names(root: Relation, moved: Moved) -> set[str]:
    """The catalog may be ahead of the plan. A column that the plan has not seen could be a protected one."""
    numbers = {column.id for column in moved.table.columns if column.name in moved.intact}
    return {column.name for column in root.columns if column.number in numbers}


class _Bodies:
    """The server does not know what a function's body uses, so the body is searched for the names."""

    def __init__(self, connection: Connection) -> None:
        self._texts: dict[int, str] = dict(run(connection, _BODIES).fetchall())
        self._by_word: dict[str, set[int]] = defaultdict(set)
        for oid, text in self._texts.items():
            for word in re.findall(r"\w+", text.lower()):
                self._by_word[word].add(oid)

    def naming(self, name: str) -> set[int]:
        """Returns the oids of the functions."""
        word = re.search(r"\w+", name.lower())
        candidates = self._by_word[word[0]] if word else self._texts
        return {oid for oid in candidates if _has_word(self._texts[oid], name)}


def _users(bodies: _Bodies, names: Mapping[Part, TableName], withheld: Mapping[Part, str]) -> dict[Part, str]:
    """Finds more functions that name a withheld table, view or function. They would fail whenever they ran."""
    staying_names = {name.name for part, name in names.items() if part not in withheld}
    causes = {}
    for part, name in names.items():
        if part not in withheld:
            continue
        users = bodies.naming(name.name)
        if name.name in staying_names and name.schema != "public":
            # Outside the usual search path, the bare name is taken to mean its namesake that is copied.
            users &= bodies.naming(name.schema)
        for oid in users:
            if (_PG_PROC, oid, 0) not in withheld:
                causes[_PG_PROC, oid, 0] = withheld[part]
    return causes


def _type_users(connection: Connection, bodies: _Bodies, tables: Sequence[Moved]) -> dict[Part, list[Part]]:
    """Maps each type to the parts that use it. It leaves out those of the target's columns, such as a renamed one's."""
    arriving = set()
    for moved in tables:
        for column in moved.shape.destination.columns:
            for definition in definitions(column.type):
                arriving.add((definition.schema, definition.name))
    type_users = {}
    for oid, schema, name, dependants in run(connection, _TYPE_USERS):
        if (schema, name) not in arriving:
            functions = [(_PG_PROC, function, 0) for function in bodies.naming(name)]
            type_users[_PG_TYPE, oid, 0] = [*map(tuple, dependants), *functions]
    return type_users


def _unused_types(type_users: Mapping[Part, Collection[Part]], withheld: Mapping[Part, str]) -> dict[Part, str]:
    """Finds more types that only withheld parts use. An enum's labels or a domain's checks tell of their values."""
    causes = {}
    for type_, users in type_users.items():
        reasons = []
        for catalog, oid, number in users:
            reasons.append(withheld.get((catalog, oid, number)) or withheld.get((catalog, oid, 0), ""))
        if all(reasons) and type_ not in withheld:
            causes[type_] = min(reasons)
    return causes


def _mentions(connection: Connection, bodies: _Bodies, columns: Sequence[tuple[Relation, str]]) -> dict[Part, str]:
    """Finds the functions and triggers that name these columns."""
    triggers = defaultdict(list)
    for oid, table, function, arguments in run(connection, _TRIGGERS):
        triggers[table].append((oid, function, arguments))
    causes = {}
    for relation, column in columns:
        cause = f"{relation.root}.{column}"
        naming = bodies.naming(column)
        for oid in naming & bodies.naming(relation.name.name):
            causes[_PG_PROC, oid, 0] = cause
        for oid, function, arguments in triggers[relation.oid]:
            if function in naming:
                causes[_PG_PROC, function, 0] = cause
            if _has_word(arguments, column):
                causes[_PG_TRIGGER, oid, 0] = cause
    return causes


def _has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))


def _followers(connection: Connection) -> dict[Part, set[Part]]:
    """Maps each part to those that cannot be copied without it."""
    followers: dict[Part, set[Part]] = defaultdict(set)
    for catalog, oid, number, other_catalog, other_oid, other_number, kind in run(connection, _DEPENDENCIES):
        dependant = (catalog, oid, number)
        needed = (other_catalog, other_oid, other_number)
        followers[needed].add(dependant)
        followers[other_catalog, other_oid, 0].add(needed)
        if kind == "i":
            # It is a piece of the other, as a view's query or a table's partition key is.
            followers[dependant].add(needed)
    return followers


def _with_dependants(followers: Mapping[Part, set[Part]], causes: Mapping[Part, str]) -> dict[Part, str]:
    withheld = dict(causes)
    waiting = list(causes)
    while waiting:
        part = waiting.pop()
        for follower in followers.get(part, set()) - withheld.keys():
            withheld[follower] = withheld[part]
            waiting.append(follower)
    return withheld
