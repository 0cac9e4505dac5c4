"""Reads the user's tables from the catalog, each with a fingerprint of what the log would not report.

A reading takes no lock on those tables. That rules out functions that open them, such as pg_partition_tree.
"""

import json
import re
from typing import Any

import psycopg

from tailrace.drivers.postgres.connection import Connection
from tailrace.drivers.postgres.money import SPELLED_DECIMALS, currency_decimals
from tailrace.drivers.postgres.types import Types
from tailrace.model.batch import Batch
from tailrace.model.errors import Transient
from tailrace.model.schema import Column, Table, TableName
from tailrace.model.source import Choose
from tailrace.sources.postgres import money
from tailrace.sources.postgres.bounds import partition_bounds
from tailrace.sources.postgres.locks import impatient
from tailrace.sources.postgres.pgoutput import logged_types, signature

STORED_GENERATED_IS_LOGGED = 180000

_NAMES = r"""
SELECT n.nspname, c.relname, c.oid::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't'
  AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
  AND NOT (n.nspname = 'tailrace' AND c.relname ~ '^tailrace_(?!messages$)') AND c.relname !~ '^tailrace_load_'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
"""
# The catalog's statistics are often out of date, and the planner would then scan it once for each partition.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off"
# A table was born as a partition if some column's catalog row is still the one written with the table: attaching
# rewrites them all. A leaf counts as born only if its parents were too, and TRUNCATE has not given it a new file.
# Given no table, pg_get_expr takes no lock.
_TABLES = r"""
SELECT json_build_object(
    'oid', c.oid::bigint, 'schema', n.nspname, 'name', c.relname, 'identity', c.relreplident, 'natts', c.relnatts,
    'primary', (SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = c.oid AND indisprimary),
    'key', (SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = c.oid AND indimmediate
            AND CASE c.relreplident WHEN 'i' THEN indisreplident WHEN 'n' THEN false ELSE indisprimary END),
    'publication', (SELECT concat_ws('/', r.oid, p.pubinsert, p.pubupdate, p.pubdelete, p.pubtruncate, p.xmin)
                    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                    WHERE r.prrelid = c.oid AND p.pubname = %(publication)s),
    'column_list', (SELECT to_jsonb(r) ->> 'prattrs' FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
                    WHERE r.prrelid = c.oid AND p.pubname = %(publication)s),
    'columns', (SELECT json_agg(json_build_object(
        'id', attnum, 'name', attname, 'oid', atttypid::bigint, 'modifier', atttypmod, 'dimensions', attndims,
        'type', format_type(atttypid, atttypmod), 'required', attnotnull, 'varies', attlen = -1,
        'xmin', xmin::text, 'generated', attgenerated,
        'parsed', CASE WHEN attgenerated <> '' THEN (
            SELECT adbin::text || ARRAY(
                SELECT pg_describe_object(refclassid, refobjid, 0) FROM pg_depend
                WHERE refclassid <> 'pg_class'::regclass AND (
                    (classid = 'pg_attrdef'::regclass AND objid = d.oid)
                    OR (classid = 'pg_class'::regclass AND objid = adrelid AND objsubid = adnum)) ORDER BY 1)::text
            FROM pg_attrdef d WHERE adrelid = attrelid AND adnum = attnum) END,
        'collation', CASE WHEN attcollation NOT IN (0, 100) THEN attcollation::regcollation::text END
        ) ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    'leaves', leaves.facts, 'nodes', leaves.nodes)::text, leaves.estimate
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, LATERAL (
    WITH RECURSIVE tree (oid, kind, path, attachments, born) AS (
        SELECT c.oid, c.relkind, '{}'::oid[], '{}'::text[], true
        UNION ALL
        SELECT child.oid, child.relkind, path || child.oid, attachments || i.xmin::text, born AND EXISTS (
            SELECT FROM pg_attribute a JOIN pg_attribute s USING (attrelid)
            WHERE attrelid = child.oid AND s.attnum = -1 AND a.attnum > 0 AND NOT a.attisdropped
              AND a.xmin = s.xmin AND a.cmin = s.cmin)
        FROM tree JOIN pg_inherits i ON i.inhparent = tree.oid JOIN pg_class child ON child.oid = i.inhrelid
        WHERE kind = 'p' AND NOT i.inhdetachpending)
    SELECT sum(greatest(l.reltuples, 0))::bigint AS estimate, json_object_agg(l.oid, json_build_object(
        'file', l.relfilenode::bigint, 'logged', l.relkind = 'r' AND l.relpersistence = 'p',
        'identity', l.relreplident, 'name', l.oid::regclass::text,
        'attached', (SELECT string_agg(attachment, '/' ORDER BY step)
                     FROM unnest(path, attachments) steps (step, attachment)),
        'born', l.relispartition AND l.relfilenode = l.oid AND born,
        'fills', (SELECT json_object_agg(attname, array_to_string(attmissingval, '') ORDER BY attnum)
                  FROM pg_attribute WHERE attrelid = l.oid AND atthasmissing AND NOT attisdropped)
    ) ORDER BY l.oid) AS facts, (
        SELECT json_agg(json_build_object(
            'oid', node.oid::bigint, 'bound', pg_get_expr(node.relpartbound, 0),
            'parent', (c.oid || path)[cardinality(path)]::bigint,
            'key', CASE WHEN kind = 'p' THEN (
                SELECT json_agg((
                    SELECT attname FROM pg_attribute WHERE attrelid = partrelid AND attnum = number
                       AND (SELECT opcdefault FROM pg_opclass WHERE oid = class)
                       AND NOT EXISTS (SELECT FROM pg_collation WHERE oid = sorting AND NOT collisdeterministic)
                ) ORDER BY place)
                FROM pg_partitioned_table, unnest(partattrs::int2[], partclass::oid[], partcollation::oid[])
                     WITH ORDINALITY parts (number, class, sorting, place)
                WHERE partrelid = node.oid) END))
        FROM tree JOIN pg_class node USING (oid) WHERE c.relkind = 'p') AS nodes
    FROM tree JOIN pg_class l USING (oid) WHERE kind <> 'p'
) leaves
WHERE c.oid = ANY (%(tables)s::oid[])
ORDER BY n.nspname, c.relname
"""


class Catalog:
    def __init__(self) -> None:
        self.known: dict[str, Table] = {}
        """By id, the latest reading of each table that still exists."""
        self._last_reading: tuple[object, list[Table]] = None, []
        self._expressions: dict[tuple[int, int], tuple[object, str]] = {}
        """By table and generated column: all that its expression's text depends on, and that text."""
        self._currency_decimals = SPELLED_DECIMALS
        self._money_types = {money.MONEY_OID}
        """The oids of money and of the domains over it that have been seen."""

    def read(self, connection: Connection, publication: str, choose: Choose) -> list[Table]:
        # If no transaction has ended since, the catalog is as it was.
        moment = connection.execute("SELECT pg_backend_pid(), pg_current_snapshot()::text").fetchone()
        last_request, tables = self._last_reading
        if last_request == (moment, choose):
            return tables
        with connection.transaction():
            connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            oids = {TableName(schema, name): oid for schema, name, oid in connection.execute(_NAMES)}
            wanted = {"publication": publication, "tables": [oids[name] for name in choose(oids)]}
            connection.execute(_BY_INDEX)
            found = [(json.loads(facts), estimate) for facts, estimate in connection.execute(_TABLES, wanted)]
            types = Types(connection, {column["oid"] for facts, _ in found for column in facts["columns"] or ()})
            for facts, _ in found:
                self._add_expressions(connection, facts, types)
        logs_stored = connection.info.server_version >= STORED_GENERATED_IS_LOGGED
        tables = []
        self._note_money(connection, types)
        for facts, estimate in found:
            table = _table(facts, estimate, types, logs_stored)
            if self._currency_decimals != SPELLED_DECIMALS:
                names = [column["name"] for column in facts["columns"] or () if column["oid"] in self._money_types]
                table = money.with_amounts(table, names, self._currency_decimals)
            tables.append(table)
        known = self.known | {table.id: table for table in tables}
        self.known = {oid: known[oid] for oid in oids.values() if oid in known}
        self._last_reading = (moment, choose), tables
        return tables

    def _note_money(self, connection: Connection, types: Types) -> None:
        if money.MONEY_OID in types.facts:
            self._currency_decimals = currency_decimals(connection)
            self._money_types |= {oid for oid in types.facts if types.beneath_domains(oid) == money.MONEY_OID}

    def with_amounts(self, batch: Batch) -> Batch:
        """Spells the batch's money as its table's columns are described."""
        if self._currency_decimals == SPELLED_DECIMALS:
            return batch
        return money.logged_amounts(batch, self._money_types, self._currency_decimals)

    def _add_expressions(self, connection: Connection, facts: dict[str, Any], types: Types) -> None:
        """The server spells an expression only under a lock on its table, so it is asked only after a change."""
        columns = facts["columns"] or []
        for column in columns:
            if not column["generated"]:
                continue
            place = facts["oid"], column["id"]
            numbers = {int(number) for number in re.findall(r":varattno (\d+)", column["parsed"])}
            inputs = [(c["name"], c["type"], types.labels(c["oid"])) for c in columns if c["id"] in numbers]
            basis = column["parsed"], inputs
            last_basis, expression = self._expressions.get(place, (None, ""))
            if basis != last_basis:
                expression = _read_expression(connection, facts, column["id"])
                self._expressions[place] = basis, expression
            column["expression"] = expression


def _read_expression(connection: Connection, facts: dict[str, Any], column: int) -> str:
    query = "SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = %s AND adnum = %s"
    name = TableName(facts["schema"], facts["name"])
    try:
        with impatient(connection):
            expression: str | None = connection.execute(query, [facts["oid"], column]).fetchall()[0][0]
    except psycopg.errors.LockNotAvailable as error:
        raise Transient(f"Waiting for a lock on {name}, to read its generated columns.") from error
    if expression is None:
        raise Transient(f"{name} was dropped while the catalog was being read.")
    return expression


def _table(facts: dict[str, Any], estimate: int | None, types: Types, logs_stored: bool) -> Table:
    columns = facts["columns"] or []
    leaves = facts["leaves"] or {}
    names = {column["id"]: column["name"] for column in columns}
    key = tuple(names[number] for number in facts["key"] or ())
    primary_key = tuple(names[number] for number in facts["primary"] or ())
    whole = facts["identity"] == "f"
    computed = [c for c in columns if c["generated"] and not (logs_stored and c["generated"] == "s")]
    listed = [names[int(number)] for number in re.findall(r"\d+", facts["column_list"] or "")]
    published = [c for c in columns if c not in computed and (not listed or c["name"] in listed)]
    logged = [(c["name"], c["oid"], c["modifier"], whole or c["name"] in key) for c in published]

    def column(c: dict[str, Any]) -> Column:
        type_ = types.describe(c["oid"], c["modifier"], c["type"], c["dimensions"])
        # Only a value of variable length goes out of line, and no short one does.
        large = c["varies"] and not (type_.precision and type_.precision * (4 if type_.scale is None else 0.5) < 20)
        large |= c in computed  # It is as missing as the values that it is computed from.
        return Column(c["name"], type_, not c["required"], c["id"], large and not whole and c["name"] not in key)

    described = tuple(map(column, columns))
    return Table(
        id=str(facts["oid"]),
        name=TableName(facts["schema"], facts["name"]),
        columns=described,
        key=key,
        primary_key=primary_key,
        whole_before=whole and all(leaf["identity"] == "f" for leaf in leaves.values()),
        signature=signature(facts["identity"], logged),
        parts=frozenset(leaves) - {str(facts["oid"])},
        bounds=partition_bounds(facts["oid"], facts["nodes"] or (), described),
        fingerprint={
            "identity": facts["identity"],
            "natts": facts["natts"],
            "publication": facts["publication"],
            "leaves": leaves,
            "attributes": [column["xmin"] for column in columns],
            "labels": {key: label for column in columns for key, label in types.labels(column["oid"]).items()},
            "generated": {c["name"]: c["expression"] for c in columns if c["generated"]},
            "computed": [column["name"] for column in computed],
            "collations": {c["name"]: c["collation"] for c in columns if c["collation"]},
            # The key is absent without a list, so that the fingerprints that targets have stored stay equal.
            **({"column_list": listed} if listed else {}),
        },
        estimated_rows=estimate or None,
        logged_types=logged_types(logged),
    )
