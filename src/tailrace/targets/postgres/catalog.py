"""Reads tables from PostgreSQL's catalog."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tailrace.drivers.postgres.connection import Connection, quote
from tailrace.drivers.postgres.types import Types
from tailrace.model.schema import Kind, TableName
from tailrace.targets.sql.dialect import Index, Stored, StoredColumn
from tailrace.targets.sql.value_index import VALUE_MARK

FAMILY = """LATERAL (SELECT CASE WHEN c.relkind = 'p' THEN ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid))
                            ELSE ARRAY[c.oid] END) tree (family)"""
"""It gives the oids of the table `c` and of its partitions, as the array `family`."""


def fires(family: str) -> str:
    """The condition that a write sets off a trigger, a rule or a foreign key of a table in this array of oids."""
    return f"""
        EXISTS (SELECT FROM pg_rewrite WHERE ev_class = ANY ({family}) AND ev_enabled = 'O')
        OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY ({family}) AND tgenabled = 'O'
                   AND (NOT tgisinternal OR tgconstrrelid <> 0))"""


# A partitioned table answers for the triggers and unique indexes of its partitions.
# The index that finds rows by value is given the columns that its expression reads.
_TABLES = f"""
SELECT n.nspname, c.relname, c.relkind = 'p',
    (SELECT json_agg(json_build_array(
        attname, atttypid::bigint, atttypmod, format_type(atttypid, atttypmod), NOT attnotnull, attgenerated <> '',
        attidentity = 'a', attcollation > 100 AND NOT (SELECT collisdeterministic FROM pg_collation
                                                       WHERE oid = attcollation)) ORDER BY attnum)
     FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    (SELECT json_agg(json_build_array(
        (SELECT relname FROM pg_class WHERE oid = indexrelid),
        CASE WHEN (SELECT strpos(relname, '{VALUE_MARK}') > 0 FROM pg_class WHERE oid = indexrelid) THEN
        (SELECT json_agg(attname ORDER BY attnum) FROM pg_attribute WHERE attrelid = indrelid AND attnum IN (
             SELECT refobjsubid FROM pg_depend
             WHERE classid = 'pg_class'::regclass AND objid = indexrelid AND refobjid = indrelid))
        ELSE
        (SELECT json_agg(attname ORDER BY place) FROM unnest(indkey) WITH ORDINALITY k (number, place)
         JOIN pg_attribute ON attrelid = indrelid AND attnum = number
         WHERE place <= indnkeyatts AND indrelid = c.oid
           AND (indpred IS NULL AND indexprs IS NULL OR NOT (indisunique OR indisexclusion)))
        END,
        (indisunique OR indisexclusion) AND indimmediate,
        EXISTS (SELECT FROM pg_constraint WHERE conrelid = indrelid AND conindid = indexrelid AND contype <> 'f')))
     FROM pg_index WHERE indrelid = ANY (family) AND (indrelid = c.oid OR (indisunique OR indisexclusion)
        AND NOT (SELECT relispartition FROM pg_class WHERE oid = indexrelid))),
    {fires("family")},
    c.relkind = 'p' OR c.relchecks > 0
FROM unnest(%s::text[], %s::text[]) wanted (schema, name)
JOIN pg_namespace n ON n.nspname = wanted.schema::name
JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = wanted.name::name AND c.relkind IN ('r', 'p'),
{FAMILY}
"""
# With an empty search path, the `=` of an extension's type has to be named with its schema.
_BASE = """
WITH RECURSIVE chain (oid, depth) AS (
    SELECT %s::oid, 0
    UNION ALL SELECT typbasetype, depth + 1 FROM chain JOIN pg_type USING (oid) WHERE typbasetype <> 0
)
SELECT format_type(t.oid, -1), t.typname, (
    SELECT 'OPERATOR(' || oprnamespace::regnamespace || '.=)' FROM pg_operator
    WHERE oprname = '=' AND oprleft = t.oid AND oprright = t.oid AND oprnamespace = t.typnamespace
      AND oprnamespace <> 'pg_catalog'::regnamespace)
FROM chain JOIN pg_type t USING (oid) ORDER BY depth DESC LIMIT 1
"""
_LOOSE = ("citext", "float4", "float8", "interval", "jsonb")
_PLAIN_TEXTS = ("text", "varchar", "bpchar", "citext")


class PostgresCatalog:
    def __init__(self) -> None:
        self._types: dict[tuple[int, int], StoredColumn] = {}

    def describe(self, connection: Connection, names: Sequence[TableName]) -> list[Stored]:
        parameters = [[name.schema for name in names], [name.name for name in names]]
        tables = []
        for schema, name, partitioned, columns, indexes, triggers, checks in connection.execute(
            _TABLES, parameters
        ).fetchall():
            stored = Stored(
                TableName(schema, name),
                # A table that inherits from this one has rows of its own.
                ("" if partitioned else "ONLY ") + quote(schema, name),
                {facts[0]: self._column(connection, *facts) for facts in columns or ()},
                tuple(Index(index, tuple(parts or ()), *flags) for index, parts, *flags in indexes or ()),
                triggers,
                checks,
            )
            tables.append(stored)
        return tables

    def _column(self, connection: Connection, name: str, oid: int, modifier: int, *facts: Any) -> StoredColumn:
        declared, nullable, generated, fixed, collated = facts
        if (oid, modifier) not in self._types:
            self._types[oid, modifier] = _column_of_type(connection, oid, modifier, declared)
        column = self._types[oid, modifier]
        loose = column.loose or collated
        return replace(
            column, name=name, declared=declared, nullable=nullable, generated=generated, fixed=fixed, loose=loose
        )


def _column_of_type(connection: Connection, oid: int, modifier: int, declared: str) -> StoredColumn:
    types = Types(connection, {oid})
    type_ = types.describe(oid, modifier, declared)
    ((base, base_name, equals),) = connection.execute(_BASE, [oid]).fetchall()
    inner = types.innermost(oid)
    is_enum = inner["form"] == "e"
    has_no_kind = (type_.element or type_).kind is Kind.TEXT
    return StoredColumn(
        "",
        declared,
        type_,
        loose=base_name in _LOOSE or (base_name == "numeric" and type_.precision is None),
        base=base,
        equals=equals or "=",
        # The operators of enums do not accept a domain over one.
        compared_as=base if is_enum and types.facts[oid]["base"] else "",
        opaque=has_no_kind and not is_enum and inner["name"] not in _PLAIN_TEXTS,
    )
