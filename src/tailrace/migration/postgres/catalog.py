"""What a PostgreSQL catalog says of the objects that can be altered in place. It is read alike at both ends."""

from dataclasses import dataclass

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection
from tailrace.migration.postgres.dump import Address
from tailrace.migration.postgres.traits import USER_SCHEMA, not_of_an_extension
from tailrace.model.checkpoint import from_json
from tailrace.model.schema import TableName

PG_CLASS = 1259
FIRST_USER_OID = 16384


@dataclass(frozen=True)
class ColumnFacts:
    name: str
    quoted: str
    """This is the name as pg_dump writes it."""
    number: int
    type: str
    collation: str
    """This is a clause, or empty for the type's own."""
    not_null: bool
    default: str | None
    default_oid: int
    generated: str
    """This is STORED, VIRTUAL or empty. The expression is in `default`."""
    inherited: bool


@dataclass(frozen=True)
class Relation:
    """A table, a partition or a materialized view."""

    oid: int
    name: TableName
    quoted: str
    kind: str
    root: TableName
    """This is the table's own name, unless it is a partition."""
    parents: tuple[TableName, ...]
    bound: str
    partition_key: str
    options: tuple[str, ...]
    replica_identity: str
    forces_security: bool
    populated: bool
    columns: tuple[ColumnFacts, ...]

    @property
    def label(self) -> str:
        return f"{'materialized view' if self.kind == 'm' else 'table'} {self.quoted}"


@dataclass(frozen=True)
class Rule:
    """An index or a constraint."""

    address: Address
    name: str
    table: TableName
    """For a domain's constraint, this is the domain."""
    kind: str
    """This is pg_constraint.contype, or `i` for an index, or `d` for a domain's check."""
    definition: str
    """Two rules that differ only in name have the same."""
    index: str
    """This statement builds its index, if it has one."""
    columns: tuple[str, ...]
    valid: bool
    deferrable: bool
    inherited: bool

    @property
    def is_unique(self) -> bool:
        return self.index.startswith("CREATE UNIQUE")


@dataclass(frozen=True)
class TypeFacts:
    """An enum, a domain or a composite type."""

    address: Address
    quoted: str
    labels: tuple[str, ...]
    attributes: tuple[str, ...]
    not_null: bool
    default: str | None


@dataclass(frozen=True)
class Catalog:
    labels: dict[Address, str]
    """A label, such as `index public.orders_day`, names the same object on any server."""
    relations: dict[TableName, Relation]
    rules: dict[str, Rule]
    types: dict[str, TypeFacts]
    """Rules and types are kept by their labels."""


_LABELS = f"""
SELECT classid::bigint, objid::bigint, type || ' ' || identity FROM (
    SELECT classid, objid FROM pg_depend
    UNION SELECT tableoid, oid FROM pg_namespace UNION SELECT tableoid, oid FROM pg_cast
    UNION SELECT tableoid, oid FROM pg_foreign_data_wrapper UNION SELECT tableoid, oid FROM pg_default_acl
) objects, pg_identify_object(classid, objid, 0)
WHERE (objid >= {FIRST_USER_OID} OR classid = 'pg_namespace'::regclass) AND identity IS NOT NULL
"""
_NAMED = f"""
SELECT c.*, json_build_array(nspname, relname) AS name FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE {USER_SCHEMA} AND relkind IN ('r', 'p', 'm', 'f') AND relname !~ '^tailrace_load_'
  AND {not_of_an_extension("pg_class", "c.oid")}
"""
_RELATIONS = f"""
WITH named AS ({_NAMED})
SELECT json_build_object(
    'oid', c.oid::bigint, 'name', c.name, 'quoted', c.oid::regclass::text, 'kind', c.relkind,
    'root', coalesce(root.name, c.name),
    'parents', ARRAY(SELECT json_build_array(nspname, relname) FROM pg_inherits JOIN pg_class p ON p.oid = inhparent
                     JOIN pg_namespace n ON n.oid = p.relnamespace WHERE inhrelid = c.oid ORDER BY inhseqno),
    'bound', coalesce(pg_get_expr(c.relpartbound, 0), ''),
    'partition_key', CASE c.relkind WHEN 'p' THEN coalesce(pg_get_partkeydef(c.oid), '') ELSE '' END,
    'options', coalesce(c.reloptions, '{{}}'), 'replica_identity', c.relreplident,
    'forces_security', c.relforcerowsecurity, 'populated', c.relispopulated,
    'columns', ARRAY(
        SELECT json_build_object(
            'name', attname, 'quoted', quote_ident(attname), 'number', attnum, 'type', format_type(atttypid, atttypmod),
            'collation', CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation
                         ELSE '' END,
            'not_null', attnotnull, 'default', pg_get_expr(adbin, adrelid), 'default_oid', coalesce(d.oid::bigint, 0),
            'generated', CASE attgenerated WHEN 's' THEN 'STORED' WHEN 'v' THEN 'VIRTUAL' ELSE '' END,
            'inherited', attinhcount > 0)
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
        LEFT JOIN pg_attrdef d ON adrelid = attrelid AND adnum = attnum
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))::text
FROM named c LEFT JOIN named root ON root.oid = pg_partition_root(c.oid)
"""
_KEY_COLUMNS = """
ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND indpred IS NULL AND indexprs IS NULL
      AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]))"""
# The index of a partitioned table is invalid, and rightly so, until all of its partitions have theirs.
_RULES = f"""
WITH named AS ({_NAMED}), rules AS (
    SELECT k.tableoid, k.oid, conname AS name, c.name AS table, contype::text AS kind,
           pg_get_constraintdef(k.oid) AS definition, coalesce(pg_get_indexdef(indexrelid), '') AS index,
           {_KEY_COLUMNS} AS columns, convalidated AS valid, condeferrable AS deferrable, NOT conislocal AS inherited
    FROM named c JOIN pg_constraint k ON conrelid = c.oid LEFT JOIN pg_index ON indexrelid = conindid AND contype <> 'f'
    WHERE contype IN ('p', 'u', 'x', 'f', 'c')
    UNION ALL
    SELECT i.tableoid, i.oid, i.relname, c.name, 'i',
           indisunique || substring(pg_get_indexdef(i.oid) FROM ' USING .*'), pg_get_indexdef(i.oid),
           {_KEY_COLUMNS}, indisvalid OR i.relkind = 'I', false, i.relispartition
    FROM named c JOIN pg_index ON indrelid = c.oid JOIN pg_class i ON i.oid = indexrelid
    WHERE NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND conindid = i.oid AND contype <> 'f')
    UNION ALL
    SELECT k.tableoid, k.oid, conname, json_build_array(nspname, typname), 'd', pg_get_constraintdef(k.oid), '',
           '{{}}', convalidated, false, false
    FROM pg_constraint k JOIN pg_type t ON t.oid = contypid JOIN pg_namespace n ON n.oid = typnamespace
    WHERE contype = 'c' AND {USER_SCHEMA} AND {not_of_an_extension("pg_type", "t.oid")})
SELECT (to_jsonb(rules) || jsonb_build_object('address', ARRAY[tableoid::bigint, oid::bigint]))::text
FROM rules WHERE definition IS NOT NULL ORDER BY oid
"""
_TYPES = f"""
SELECT json_build_object(
    'address', ARRAY[t.tableoid::bigint, t.oid::bigint], 'quoted', t.oid::regtype::text, 'not_null', typnotnull,
    'default', pg_get_expr(typdefaultbin, 0),
    'labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
    'attributes', ARRAY(SELECT quote_ident(attname) || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
                        WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))::text
FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace
WHERE {USER_SCHEMA} AND (typtype IN ('d', 'e') OR (SELECT relkind = 'c' FROM pg_class WHERE oid = typrelid))
"""
# A row of a catalog gets a new xmin whenever DDL changes it. Temporary tables come and go all the time.
_VERSION = f"""
WITH lasting AS (SELECT oid, xmin FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relpersistence <> 't')
SELECT count(*), sum(hashtext(xmin::text)) FROM (
    SELECT xmin FROM lasting
    UNION ALL SELECT xmin FROM pg_attribute WHERE attrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid = 0 OR conrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT xmin FROM pg_type WHERE typtype IN ('d', 'e', 'r')
    UNION ALL SELECT xmin FROM pg_proc WHERE oid >= {FIRST_USER_OID}
    UNION ALL SELECT xmin FROM pg_index WHERE indrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT xmin FROM pg_attrdef WHERE adrelid IN (SELECT oid FROM lasting)
    UNION ALL SELECT xmin FROM pg_enum UNION ALL SELECT xmin FROM pg_trigger UNION ALL SELECT xmin FROM pg_rewrite
    UNION ALL SELECT xmin FROM pg_policy UNION ALL SELECT xmin FROM pg_sequence UNION ALL SELECT xmin FROM pg_inherits
) rows
"""


def catalog_version(connection: Connection) -> object:
    """Returns something that changes with each migration. It takes no lock on any table."""
    return run(connection, _VERSION).fetchone()


def read_catalog(connection: Connection) -> Catalog:
    labels = {(catalog, oid): label for catalog, oid, label in run(connection, _LABELS)}
    relations = [from_json(Relation, text) for (text,) in run(connection, _RELATIONS)]
    rules = [from_json(Rule, text) for (text,) in run(connection, _RULES)]
    types = [from_json(TypeFacts, text) for (text,) in run(connection, _TYPES)]
    return Catalog(
        labels,
        {relation.name: relation for relation in relations},
        {labels[rule.address]: rule for rule in rules if rule.address in labels},
        {labels[type_.address]: type_ for type_ in types if type_.address in labels},
    )
