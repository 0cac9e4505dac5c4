"""A PostgreSQL table with every type, and its rows as the source and Spark each give them.

Each side turns its cells into plain numbers and text by its own functions, so none of Tailrace's code is in between.
"""

from tests.servers.postgres_database import PINNED

# Each column has its type, and then the value of each row. A shorter list is filled with NULL.
EDGES = {
    "flag": ("bool", "t", "f", "t"),
    "small": ("int2", "-32768", "32767", "0", "-1"),
    "medium": ("int4", "-2147483648", "2147483647", "0", "-1", "7"),
    "big": ("int8", "-9223372036854775808", "9223372036854775807", "0", "-1", "9007199254740993"),
    "single": ("float4", "-Infinity", "3.4028235e38", "-0", "1e-45", "0.1", "NaN"),
    "double": ("float8", "-1.7976931348623157e308", "Infinity", "-0", "5e-324", "0.30000000000000004", "NaN"),
    "price": ("numeric(9, 2)", "-9999999.99", "9999999.99", "0", "-0.01", "1.5"),
    "amount": ("numeric(18, 4)", "-99999999999999.9999", "99999999999999.9999", "0", "-0.0128", "0.0128"),
    "huge": ("numeric(38, 10)", f"-{'9' * 28}.{'9' * 10}", f"{'9' * 28}.{'9' * 10}", "0", "-1e-10", "1.28e-8"),
    "unbounded": ("numeric", "-1e40", "1.500", "0", "1e-50", "Infinity", "NaN"),
    "day": ("date", "4713-01-01 BC", "5874897-12-31", "0001-01-01", "1582-10-10", "1969-12-31", "9999-12-31"),
    "local": (
        "timestamp",
        *("4713-01-01 00:00 BC", "200000-12-31 23:59:59", "0001-01-01 00:00", "1582-10-10 12:00"),
        *("1969-12-31 23:59:59.999999", "9999-12-31 23:59:59.999999", "2030-03-10 02:30"),
    ),
    "moment": (
        "timestamptz",
        *("4713-01-01 00:00+00 BC", "200000-12-31 23:59:59+00", "0001-01-01 00:00+00", "1880-01-01 00:00+09:18:59"),
        *("1969-12-31 23:59:59.999999+00", "9999-12-31 23:59:59.999999+00", "2030-11-03 01:30-05"),
    ),
    "bytes": ("bytea", r"\x", r"\x" + "ff" * 100, r"\x00", r"\x00ff5c", r"\x80"),
    "words": ("text", "", "🙂" * 100, "NULL", "a/b=c%20 '\"\\\n", "\ufeff長", "🙂", "\uffff"),
    "padded": ("char(3)", "", "abc", "a"),
    "id4": ("uuid", "00000000-0000-0000-0000-000000000000", "ffffffff-ffff-ffff-ffff-ffffffffffff"),
    "document": ("jsonb", "null", '{"a": [1.0, "é"]}'),
    "clock": ("time", "00:00", "24:00", "00:00:00.000001"),
    "zoned_clock": ("timetz", "12:00+05:45:30"),
    "span": ("interval", "-1 year +2 days -00:00:00.000001", "0"),
    "list": ("int[]", "{}", "{{1,NULL},{3,4}}"),
    "address": ("inet", "2001:db8::1/64"),
    "bits": ("varbit", "", "101"),
}
ROWS = 8
"""The last of them has only NULLs."""

_SPARK_TYPES = {
    "boolean": "boolean",
    "smallint": "int",
    "integer": "int",
    "bigint": "bigint",
    "real": "float",
    "double precision": "double",
    "date": "date",
    "timestamp without time zone": "timestamp_ntz",
    "timestamp with time zone": "timestamp",
    "bytea": "binary",
}
_MICROSECONDS = "(extract(epoch FROM {0}) * 1000000)::int8"
# By Spark's type: the cell in PostgreSQL, the cell in Spark, and the way back from that to Spark's own value.
_CELLS = {
    "boolean": ("{0}", "{0}", "{0}"),
    "int": ("{0}", "{0}", "int('{0}')"),
    "bigint": ("{0}", "{0}", "bigint('{0}')"),
    "float": ("{0}::float8", "{0}", "float('{0}')"),
    "double": ("{0}", "{0}", "double('{0}')"),
    "decimal": ("{0}::text", "string({0})", "{0}BD"),
    "date": ("{0} - '1970-01-01'", "unix_date({0})", "date_from_unix_date({0})"),
    "timestamp": (_MICROSECONDS, "unix_micros({0})", "timestamp_micros({0})"),
    "timestamp_ntz": (
        _MICROSECONDS,
        "bigint(CAST({0} - timestamp_ntz'1970-01-01' AS decimal(20, 6)) * 1000000)",
        "timestampadd(MICROSECOND, {0}L, timestamp_ntz'1970-01-01')",
    ),
    "binary": ("upper(encode({0}, 'hex'))", "hex({0})", "X'{0}'"),
    "string": ("CASE WHEN {0} IS NOT NULL THEN format('%s', {0}) END", "{0}", "{0}"),
}


def create(source, table, names=tuple(EDGES)):
    columns = ", ".join(f'"{name}" {EDGES[name][0]}' for name in names)
    source.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, {columns}); ALTER TABLE {table} REPLICA IDENTITY FULL")
    with source.connect() as connection:
        for id_ in range(ROWS):
            cells = [dict(enumerate(EDGES[name][1:])).get(id_) for name in names]
            connection.execute(f"INSERT INTO {table} VALUES ({id_}{', %s' * len(names)})", cells)


def spark_types(source, table):
    """Returns the type that the manual promises for each of the source's columns."""
    query = """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
               WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
    types = {}
    for name, type_ in source.sql(query, [table]):
        is_decimal = type_.startswith("numeric(")
        types[name] = type_.replace("numeric", "decimal") if is_decimal else _SPARK_TYPES.get(type_, "string")
    return types


def source_rows(source, table):
    """Returns each row as a dict, by its id."""
    types = spark_types(source, table)
    cells = ", ".join(_forms(type_)[0].format(f'"{name}"') for name, type_ in types.items())
    with source.connect(options=PINNED) as connection:
        rows = [_named(types, row) for row in connection.execute(f"SELECT {cells} FROM {table}")]
    return {row["id"]: row for row in rows}


def described(spark, table):
    """Returns the type that Spark finds for each column."""
    return {name: type_ for name, type_, _ in spark.sql(f"DESCRIBE QUERY SELECT * FROM {table}")}


def spark_rows(spark, table, types):
    cells = ", ".join(_forms(type_)[1].format(f"`{name}`") for name, type_ in types.items())
    return [_named(types, row) for row in spark.sql(f"SELECT {cells} FROM {table}")]


def literal(cell, type_):
    """Returns Spark's SQL for a cell that `source_rows` gave."""
    if type_ == "string":
        return f"string(X'{cell.encode().hex()}')"
    return _forms(type_)[2].format(cell)


def _forms(type_):
    return _CELLS[type_.partition("(")[0]]


def _named(names, row):
    """A float becomes text, so that NaN equals itself and the two zeros differ."""
    return {name: repr(cell) if isinstance(cell, float) else cell for name, cell in zip(names, row, strict=True)}
