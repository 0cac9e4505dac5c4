import random
from contextlib import ExitStack, closing

import pytest

import tailrace
from tailrace.engine.mend.meaning import faithful
from tailrace.formats.digests import digest_of
from tailrace.model.batch import Rows
from tailrace.model.destination import Destination
from tailrace.model.digests import Buckets, Digest
from tailrace.model.schema import TEXT, Column, Kind, TableName, Type
from tailrace.model.scope import Scope
from tailrace.task_connectors import create_source, create_target
from tailrace.taskfile import read_task
from tests.servers.mysql import MariaDBServer
from tests.servers.postgres_database import PostgresDatabase

WORDS = ["", " ", "a", "A", "a ", "|", "~", "~N", "~|", "\\", "''", "NULL", "é", "😀", "\n", ","]


def text(rng):
    return "'" + "".join(rng.choices(WORDS, k=rng.randrange(4))) + "'"


def moment(rng):
    fraction = rng.choice(["", ".5", ".000001", ".123450"])
    return f"'{rng.randrange(1971, 2037)}-0{rng.randrange(1, 10)}-10 20:30:{rng.choice(['00', '10', '59'])}{fraction}'"


COMMON = {
    "bigint": lambda rng: str(rng.choice([0, -1, 2**63 - 1, -(2**63), rng.randrange(-999, 999)])),
    "decimal(20,4)": lambda rng: f"{rng.randrange(-(10**9), 10**9) / rng.choice([1, 10**4, 10**9]):.4f}",
    "varchar(20)": text,
    "text": text,
    "date": lambda rng: moment(rng)[:11] + "'",
    "double precision": lambda rng: repr(rng.uniform(1, 1e9) * rng.choice([1, -1])),
}
POSTGRES = {
    "boolean": lambda rng: rng.choice(["true", "false"]),
    "char(14)": text,
    "timestamp": moment,
    "timestamptz": moment,
    "time": lambda rng: "'" + moment(rng)[12:],
    "uuid": lambda rng: f"'{rng.getrandbits(128):032x}'",
    "bytea": lambda rng: f"'\\x{rng.randbytes(rng.randrange(4)).hex()}'",
}
MARIADB = {
    "datetime(6)": moment,
    "datetime": moment,
    "timestamp(3) NULL": moment,
    "varbinary(9)": lambda rng: f"X'{rng.randbytes(rng.randrange(4)).hex()}'",
    "bit(8)": lambda rng: str(rng.randrange(256)),
    "int(6) zerofill": lambda rng: str(rng.randrange(999)),
    "varchar(9) CHARACTER SET latin1": lambda rng: rng.choice(["'é|'", "'?'", "''"]),
    "enum('a', '~N')": lambda rng: rng.choice(["'a'", "'~N'"]),
}


@pytest.fixture(scope="module")
def mariadb():
    with MariaDBServer() as server:
        yield server


def total(hasher, by_own_hash=False):
    return sum(hasher.digests(Buckets(None, 1, by_own_hash=by_own_hash), 251).values(), Digest())


@pytest.mark.heavy
@pytest.mark.parametrize("origin", ["postgres", "mariadb"])
def test_sql_and_python_hash_alike(origin, source, target, duckdb_target, mariadb, make_task):
    rng = random.Random(18)
    types = COMMON | (POSTGRES if origin == "postgres" else MARIADB)
    rows = [
        f"({key - 100}, {', '.join('NULL' if rng.random() < 0.15 else make(rng) for make in types.values())})"
        for key in range(300)
    ]
    insert = f"INSERT INTO t VALUES {', '.join(rows)}"
    if origin == "mariadb":
        source = mariadb.create_database()
        insert = insert.replace("\\", "\\\\")
    source.sql(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{n} {name}' for n, name in enumerate(types))})")
    source.sql(insert)
    targets = {"postgres": target.url, "duckdb": duckdb_target.url, "mariadb": mariadb.create_database().url}
    task = make_task(source, targets=targets, tables=["t"])
    tailrace.run(task.path, until_caught_up=True)

    settings = read_task(task.path)
    with closing(create_source(settings)) as reader, closing(reader.glance()) as snapshot:
        table = next(table for table in reader.tables() if table.name.name == "t")
        names = table.layout
        read = Rows.concat([rows for part in snapshot.parts(table, names) for rows in part()])
        expected = {name: digest_of(read, ["id", name]) for name in names[1:]}
        assert {name: total(snapshot.hasher(table, names, ["id", name], Scope())) for name in expected} == expected
        hasher = snapshot.hasher(table, names, names, Scope())
        buckets = {column: hasher.digests(Buckets(column, 1), 251) for column in ("id", None)}
        assert total(hasher) == digest_of(read, names) and len(read) == 300
        own = (hasher.own_hash(), total(hasher, by_own_hash=True))
    for label in targets:
        with closing(create_target(settings, label)) as copy:
            destination = copy.peek().tables[str(table.name)].destination
            with closing(copy.view()) as view:
                found = {name: total(view.hasher(destination, ["id", name], Scope())) for name in expected}
                assert found == expected, label
                hasher = view.hasher(destination, names, Scope())
                if origin == label == "postgres":
                    assert (hasher.own_hash(), total(hasher, by_own_hash=True)) == own
                    assert own[1] != total(hasher)
                for column, digests in buckets.items():
                    assert hasher.digests(Buckets(column, 1), 251) == digests, label
                    number = min(digests)
                    opened = Rows.concat(list(hasher.rows(Buckets(column, 251, (number,)))))
                    assert digest_of(opened, names) == digests[number], label


LOOKING_ALIKE = {
    "bigint": ["0", "1", "-1", "4294967296", "4294967297", "-4294967296"],
    "numeric": ["1.0", "1.00", "-1.0", "0", "NaN"],
    "real": ["0", "-0", "NaN", "Infinity", "0.1"],
    "double precision": ["0", "-0", "NaN", "0.1", "0.10000000000000002"],
    "boolean": ["true", "false"],
    "text": ["", " ", "a", "A", "a "],
    "bpchar": ["a", "a "],
    "bytea": ["", "\\x00", "\\x0000"],
    "date": ["2000-01-01", "infinity", "5874897-12-31"],
    # PostgreSQL's own hash takes the first two for the same, as they are 0 and 2**32 + 1 microseconds.
    "time": ["00:00:00", "01:11:34.967297", "24:00:00"],
    "timestamp": ["2000-01-01 00:00:00", "2000-01-01 01:11:34.967297", "infinity"],
    "timestamptz": ["2000-01-01 00:00:00+00", "2000-01-01 01:11:34.967297+00"],
    "interval": ["1 day", "24 hours"],
    "jsonb": ["1.0", "1.00", "null"],
    "int[]": ["{}", "{NULL}", "{1}", "[2:2]={1}"],
    "uuid": ["0" * 32, "0" * 31 + "1"],
}


def hasher_of(task, stack, name):
    reader = stack.enter_context(closing(create_source(read_task(task.path))))
    snapshot = stack.enter_context(closing(reader.glance()))
    table = next(table for table in reader.tables() if table.name.name == name)
    hashed = [column for column in table.layout if column != "id"]
    return snapshot.hasher(table, table.layout, hashed, Scope())


def test_postgresqls_own_hash_tells_apart_all_that_the_text_does(source, target, make_task):
    columns = [f"{side}{number} {type_}" for number, type_ in enumerate(LOOKING_ALIKE) for side in "ab"]
    inserts = [
        f"INSERT INTO t ({side}{number}) VALUES ('{value}');"
        for number, values in enumerate(LOOKING_ALIKE.values())
        for value in values
        for side in "ab"
    ]
    source.script(f"""CREATE TABLE t (id serial PRIMARY KEY, {", ".join(columns)});
                      INSERT INTO t DEFAULT VALUES; {"".join(inserts)}
                      CREATE TABLE pairs (a int, b text); INSERT INTO pairs VALUES (1, 'x'), (2, 'y');
                      CREATE TABLE swapped (a int, b text); INSERT INTO swapped VALUES (1, 'y'), (2, 'x');
                      CREATE TABLE dates (a date, b text)""")
    task = make_task(source, target)
    with ExitStack() as stack:
        each_row = hasher_of(task, stack, "t").digests(Buckets(None, 1, by_own_hash=True), 1 << 40)
        assert len(each_row) == len(inserts) + 1
        pairs, swapped, dates = (hasher_of(task, stack, name) for name in ("pairs", "swapped", "dates"))
        assert total(pairs, by_own_hash=True) != total(swapped, by_own_hash=True)
        assert pairs.own_hash() == swapped.own_hash() != dates.own_hash()


@pytest.mark.heavy
def test_the_same_bytes_in_another_encoding_are_not_taken_for_the_same_text(source, target, make_task, cleanup):
    name = f"{source.name}_latin1"
    source.server.admin.sql(f"CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    latin = cleanup.enter_context(PostgresDatabase(source.server, name))
    latin.script("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, chr(195) || chr(169))")
    task = make_task(latin, target)
    tailrace.run(task.path, until_caught_up=True)
    assert tailrace.verify(task.path)["equal"]
    target.sql("UPDATE t SET v = 'é'")
    assert not tailrace.verify(task.path)["equal"]


def test_rows_that_look_alike_have_different_digests():
    cells = [None, "", " ", "a", "A", "a ", "|", "~", "~N", "~|", "~~", "a|", "|a", "N"]
    rows = [(left, right) for left in cells for right in cells]
    assert len({digest_of(Rows.from_tuples("ab", [row]), "ab") for row in rows}) == len(rows)


@pytest.mark.parametrize(
    ("type_", "value", "harmless", "harmful"),
    [
        (Type(Kind.DECIMAL), "1.25", "1.2500", "1.3"),
        (Type(Kind.DECIMAL), "0.00001", "1e-05", "1e-04"),
        (Type(Kind.INT, 32), "10", "10.00", "1"),
        (Type(Kind.FLOAT, 64), "0.123456789", "1.23456789e-01", "0.12345679"),
        (Type(Kind.DATE), "2030-01-31", "2030-01-31 00:00:00", "2030-02-01"),
        (Type(Kind.TIMESTAMP, 6), "2030-01-31 12:00:00.5", "2030-01-31 12:00:00.5+00", "2030-01-31 12:00:01"),
        (TEXT, "007", "007  ", "7"),
        (TEXT, "a", "a ", None),
    ],
)
def test_a_respelling_that_changes_the_value_is_not_believed(type_, value, harmless, harmful):
    table = Destination(TableName("public", "t"), (Column("v", type_),))
    rows = Rows.from_tuples("v", [(value,), (value,), (None,)])
    respelled = Rows.from_tuples("v", [(harmless,), (harmful,), (None,)])
    assert faithful(table, rows, respelled).column("v").to_pylist() == [harmless, value, None]
