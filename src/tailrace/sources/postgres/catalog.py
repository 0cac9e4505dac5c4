"""Reads the user's tables from the catalog, each with a fingerprint of what the log would not report."""

import json
from typing import Any

from tailrace.drivers.postgres import Connection
from tailrace.drivers.postgres_types import Types
from tailrace.model.schema import Column, Table, TableName
from tailrace.sources.postgres.pgoutput import signature

STORED_GENERATED_IS_LOGGED = 180000

# A table was born as a partition if some column's catalog row is still the one written with the table: attaching
# rewrites them all. A leaf counts as born only if its parents were too, and TRUNCATE has not given it a new file.
_TABLES = r"""
SELECT json_build_object(
    'oid', c.oid::bigint, 'schema', n.nspname, 'name', c.relname, 'identity', c.relreplident, 'natts', c.relnatts,
    'primary', (SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = c.oid AND indisprimary),
    'key', (SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = c.oid AND indimmediate
            AND CASE c.relreplident WHEN 'i' THEN indisreplident WHEN 'n' THEN false ELSE indisprimary END),
    'publication', (SELECT concat_ws('/', r.oid, p.pubinsert, p.pubupdate, p.pubdelete, p.pubtruncate, p.xmin)
                    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                    WHERE r.prrelid = c.oid AND p.pubname = %s),
    'columns', (SELECT json_agg(json_build_object(
        'id', attnum, 'name', attname, 'oid', atttypid::bigint, 'modifier', atttypmod, 'dimensions', attndims,
        'type', format_type(atttypid, atttypmod), 'required', attnotnull, 'varies', attlen = -1,
        'xmin', xmin::text, 'generated', attgenerated,
        'expression', CASE WHEN attgenerated <> '' THEN
            (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum) END,
        'collation', CASE WHEN attcollation NOT IN (0, 100) THEN attcollation::regcollation::text END
        ) ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    'leaves', leaves.facts)::text, leaves.estimate
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, LATERAL (
    SELECT sum(greatest(l.reltuples, 0))::bigint AS estimate, json_object_agg(l.oid, json_build_object(
        'file', l.relfilenode::bigint, 'logged', l.relkind = 'r' AND l.relpersistence = 'p',
        'identity', l.relreplident, 'name', l.oid::regclass::text,
        'attached', (SELECT string_agg(i.xmin::text, '/' ORDER BY i.inhrelid) FROM pg_inherits i WHERE l.relispartition
                     AND i.inhrelid IN (SELECT relid FROM pg_partition_ancestors(l.oid))),
        'born', l.relispartition AND l.relfilenode = l.oid AND NOT EXISTS (
            SELECT FROM pg_partition_ancestors(l.oid) WHERE relid <> c.oid AND NOT EXISTS (
                SELECT FROM pg_attribute a JOIN pg_attribute s USING (attrelid)
                WHERE attrelid = relid AND s.attnum = -1 AND a.attnum > 0 AND NOT a.attisdropped
                  AND a.xmin = s.xmin AND a.cmin = s.cmin)),
        'fills', (SELECT json_object_agg(attname, array_to_string(attmissingval, '') ORDER BY attnum)
                  FROM pg_attribute WHERE attrelid = l.oid AND atthasmissing AND NOT attisdropped)
    ) ORDER BY l.oid) AS facts
    FROM (SELECT c.oid WHERE c.relkind = 'r' UNION ALL
          SELECT relid FROM pg_partition_tree(c.oid) WHERE c.relkind = 'p' AND isleaf) tree JOIN pg_class l USING (oid)
) leaves
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't'
  AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
  AND NOT (n.nspname = 'tailrace' AND c.relname ~ '^tailrace_(?!messages$)') AND c.relname !~ '^tailrace_load_'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY n.nspname, c.relname
"""


def read_tables(connection: Connection, publication: str) -> list[Table]:
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        found = [(json.loads(facts), estimate) for facts, estimate in connection.execute(_TABLES, [publication])]
        types = Types(connection, {column["oid"] for facts, _ in found for column in facts["columns"] or ()})
    logs_stored = connection.info.server_version >= STORED_GENERATED_IS_LOGGED
    return [_table(facts, estimate, types, logs_stored) for facts, estimate in found]


def _table(facts: dict[str, Any], estimate: int | None, types: Types, logs_stored: bool) -> Table:
    columns, leaves = facts["columns"] or [], facts["leaves"] or {}
    names = {column["id"]: column["name"] for column in columns}
    key, primary_key = (tuple(names[number] for number in facts[which] or ()) for which in ("key", "primary"))
    whole = facts["identity"] == "f"
    computed = [c for c in columns if c["generated"] and not (logs_stored and c["generated"] == "s")]
    logged = [(c["name"], c["oid"], c["modifier"], whole or c["name"] in key) for c in columns if c not in computed]

    def column(c: dict[str, Any]) -> Column:
        type_ = types.describe(c["oid"], c["modifier"], c["type"], c["dimensions"])
        # Only a value of variable length goes out of line, and no short one does.
        large = c["varies"] and not (type_.precision and type_.precision * (4 if type_.scale is None else 0.5) < 20)
        large |= c in computed  # It is as missing as the values that it is computed from.
        return Column(c["name"], type_, not c["required"], c["id"], large and not whole and c["name"] not in key)

    return Table(
        id=str(facts["oid"]),
        name=TableName(facts["schema"], facts["name"]),
        columns=tuple(map(column, columns)),
        key=key,
        primary_key=primary_key,
        whole_before=whole and all(leaf["identity"] == "f" for leaf in leaves.values()),
        signature=signature(facts["identity"], logged),
        parts=frozenset(leaves) - {str(facts["oid"])},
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
        },
        estimated_rows=estimate or None,
    )
