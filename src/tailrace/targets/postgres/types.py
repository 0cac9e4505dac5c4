"""Names PostgreSQL's types for logical ones, and creates those that a PostgreSQL source defined."""

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection, literal, quote
from tailrace.drivers.postgres.types import ENGINE
from tailrace.model.errors import TableError
from tailrace.model.schema import Definition, Kind, Type

_PLAIN = {
    Kind.BOOL: "boolean",
    Kind.TEXT: "text",
    Kind.BINARY: "bytea",
    Kind.DATE: "date",
    Kind.INTERVAL: "interval",
    Kind.UUID: "uuid",
    Kind.JSON: "json",  # jsonb would reorder keys and drop repeated ones.
}
_TIMED = {
    Kind.TIME: "time{} without time zone",
    Kind.TIMETZ: "time{} with time zone",
    Kind.TIMESTAMP: "timestamp{} without time zone",
    Kind.TIMESTAMPTZ: "timestamp{} with time zone",
}
_MEMBERS = """
SELECT CASE typtype WHEN 'e' THEN 'enum' WHEN 'd' THEN 'domain' WHEN 'c' THEN 'composite' WHEN 'r' THEN 'range' END,
    CASE typtype
    WHEN 'e' THEN ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid)
    WHEN 'd' THEN ARRAY[format_type(typbasetype, typtypmod)]
    ELSE ARRAY(SELECT quote_ident(attname) || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
               WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) END
FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace WHERE nspname = %s AND typname = %s
"""


def is_native(type_: Type) -> bool:
    return type_.native is not None and type_.native.engine == ENGINE


def type_name(type_: Type) -> str:
    """Spells the type as format_type does."""
    if type_.native and is_native(type_):
        return type_.native.name
    if type_.element:
        return f"{type_name(type_.element)}[]"
    size = type_.precision
    match type_.kind:
        case Kind.INT if (size or 64) <= 16:
            return "smallint"
        case Kind.INT:
            return "integer" if (size or 64) <= 32 else "bigint"
        case Kind.FLOAT:
            return "real" if (size or 64) <= 32 else "double precision"
        case Kind.DECIMAL:
            scale = type_.scale or 0
            return f"numeric({size},{scale})" if size and 0 <= scale <= size <= 1000 else "numeric"
        case Kind.TEXT if size and size <= 10_485_760:
            return f"character varying({size})"
        case kind if kind in _TIMED:
            return _TIMED[kind].format(f"({size})" if size is not None and size < 6 else "")
    return _PLAIN[type_.kind]


def definitions(type_: Type) -> tuple[Definition, ...]:
    return type_.native.definitions if type_.native and is_native(type_) else ()


def has_schema(connection: Connection, schema: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]).fetchall())


def provide_schema(connection: Connection, schema: str) -> None:
    # IF NOT EXISTS would still want the privilege to create one.
    if not has_schema(connection, schema):
        run(connection, f"CREATE SCHEMA {quote(schema)}")


def provide_type(connection: Connection, wanted: Definition) -> None:
    if wanted.form == "extension":
        if not connection.execute("SELECT 1 FROM pg_extension WHERE extname = %s", [wanted.name]).fetchall():
            provide_schema(connection, wanted.schema)
            run(connection, f"CREATE EXTENSION {quote(wanted.name)} SCHEMA {quote(wanted.schema)} CASCADE")
        return
    name = quote(wanted.schema, wanted.name)
    members = list(wanted.members)
    found = connection.execute(_MEMBERS, [wanted.schema, wanted.name]).fetchone()
    if found is None:
        provide_schema(connection, wanted.schema)
        listed = ", ".join(map(literal, members) if wanted.form == "enum" else members)
        shapes = {
            "enum": f"ENUM ({listed})",
            "domain": listed,
            "composite": f"({listed})",
            "range": f"RANGE ({listed})",
        }
        run(connection, f"CREATE {'DOMAIN' if wanted.form == 'domain' else 'TYPE'} {name} AS {shapes[wanted.form]}")
        return
    form, present = found
    if form == wanted.form == "enum":
        for place, label in enumerate(members):
            if label not in present:
                following = next((f"BEFORE {literal(later)}" for later in members[place:] if later in present), "")
                run(connection, f"ALTER TYPE {name} ADD VALUE {literal(label)} {following}")
    elif form == wanted.form == "composite" and members[: len(present)] == present:
        for member in members[len(present) :]:
            run(connection, f"ALTER TYPE {name} ADD ATTRIBUTE {member}")
    elif form != wanted.form or (form != "range" and members != present):
        message = f"The type {name} on the target is not the source's {wanted.form} of {', '.join(members)}."
        raise TableError(message, "Alter or rename it on the target, then reload the table.")
