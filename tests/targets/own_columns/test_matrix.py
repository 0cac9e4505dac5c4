"""The edge values of every source type, written into every type of column that a user might have made.

Each arrives exactly or is refused. The servers spell what they hold by their own casts, and PostgreSQL compares the two
texts, so no conversion of ours takes part in the verdict.

A source type has one table, with a column for each of the target's types. Each row has one value, in one of those.
"""

import json
import re
from contextlib import ExitStack, closing
from dataclasses import dataclass

import psycopg
import pytest

from tailrace.conformance.target_suite.rig import Rig, insert
from tailrace.model.destination import Destination, Mode
from tailrace.model.errors import BadRow
from tailrace.model.schema import TableName
from tailrace.operations.check.check import check
from tailrace.task_connectors import create_source
from tailrace.taskfile import read_task
from tests.harness.live import live
from tests.servers.postgres_database import PINNED
from tests.targets.drivers import DuckDBDriver, PostgresDriver
from tests.targets.mysql_driver import MySQLDriver
from tests.targets.own_columns.edge_values import DUCKDB, JUDGES, MYSQL, POSTGRES

pytestmark = pytest.mark.timeout(1800)

# These are the pairs that were once stored as other values, or refused for no reason.
FEW = {"numeric(19,4)", "interval", "text", "bit(1)", "bit(8)", "money", "bit varying(8)", "interval day", "boolean"}
FEW |= {"jsonb", "char(3)", "BIT", "BOOLEAN", "VARCHAR", "longtext"}
STREAMED = 100_000
MIDNIGHT = r" 00:00:00(\.0+)?$"


@dataclass
class End:
    engine: str
    database: object
    types: list

    @property
    def is_mysql(self):
        return self.engine in ("mariadb", "mysql")

    def table(self, number):
        return f"t{number}" if self.is_mysql else f"shop.t{number}"

    def run(self, script):
        if self.is_mysql:
            self.database.script(f"SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00'; {script}")
        else:
            self.database.sql(f"SET TimeZone = 'UTC'; {script}")

    def create(self, tables):
        """`tables` has the types of each one's columns."""
        statements = [] if self.is_mysql else ["CREATE SCHEMA shop"]
        if self.engine == "postgres":
            statements.append("CREATE TYPE public.label AS ENUM ('a', '10')")
        for number, types in enumerate(tables):
            columns = ", ".join(f"c{place} {type_.declared}" for place, type_ in enumerate(types))
            options = " ENGINE = InnoDB DEFAULT CHARSET = utf8mb4" if self.is_mysql else ""
            statements.append(f"CREATE TABLE {self.table(number)} (id int PRIMARY KEY, {columns}){options}")
        self.run("; ".join(statements))

    def texts(self, reader, number, place, type_, as_number):
        """By row, the server's own text of each value in a column."""
        value = ((as_number and type_.number) or type_.text or "{}").format(f"c{place}")
        text = f"CAST({value} AS CHAR)" if self.is_mysql else f"CAST({value} AS text)"
        return dict(reader.query(f"SELECT id, {text} FROM {self.table(number)} WHERE c{place} IS NOT NULL"))


@pytest.fixture
def open_end(request, cleanup):
    def open_(engine, role, only):
        if engine == "postgres":
            database, types = request.getfixturevalue(role), POSTGRES
        elif engine == "duckdb":
            database, types = request.getfixturevalue("duckdb_target"), DUCKDB
        else:
            server = request.getfixturevalue("mysql_target_servers")(engine)
            database, types = cleanup.enter_context(server.create_database()), MYSQL
        types = [
            type_ for type_ in types if (type_.values or role == "target") and (not only or type_.declared in only)
        ]
        return End(engine, database, types)

    return open_


def refused_columns(task):
    problems = [problem for problem in check(read_task(task.path)).problems if not problem.warning]
    found = [re.search(r"t(\d+): column c(\d+) is .* on the target, which could", each.message) for each in problems]
    assert all(found), problems
    return {(int(match[1]), int(match[2])) for match in found}


def fill(source, accepted, first_id):
    statements = []
    for number, place in accepted:
        values = source.types[number].values
        rows = ", ".join(f"({first_id + 100 * place + nth}, {value})" for nth, value in enumerate(values))
        statements.append(f"INSERT INTO {source.table(number)} (id, c{place}) VALUES {rows}")
    source.run("; ".join(statements))


def are_equal(judge, family, ours, theirs):
    if family == "timestamp":
        # PostgreSQL cannot read MySQL's impossible dates, so those are compared as text, without their midnight.
        ours = re.sub(MIDNIGHT, "", ours)
        theirs = re.sub(MIDNIGHT, "", theirs)
    if ours == theirs:
        return True
    left, right = (JUDGES[family].format(f"(%({side})s::text)") for side in ("ours", "theirs"))
    try:
        return judge.execute(f"SELECT {left} = {right}", {"ours": ours, "theirs": theirs}).fetchone()[0]
    except psycopg.DataError:
        return False


def compare(source, target, accepted, judge):
    """Returns the values that changed, and the table, column and row of those that did not arrive."""
    changed = []
    absent = set()
    with source.database.reading() as ours, target.database.reading() as theirs:
        for number, place in accepted:
            given, own = source.types[number], target.types[place]
            as_number = given.family == "number"
            # A user who keeps a text as a document or a UUID has chosen to have it laid out anew.
            family = own.family if given.family == "text" and own.family in ("json", "uuid") else given.family
            stored = target.texts(theirs, number, place, own, as_number)
            for row, text in source.texts(ours, number, place, given, as_number).items():
                if row not in stored:
                    absent.add((number, place, row))
                elif not are_equal(judge, family, text, stored[row]):
                    changed.append(f"{given.declared} {text!r} became {own.declared} {stored[row]!r}")
    return sorted(set(changed)), absent


def quarantined(target):
    table = "tailrace_exceptions" if target.is_mysql else "tailrace.tailrace_exceptions"
    found = set()
    for name, key in target.database.sql(f"SELECT table_name, row_key FROM {table}"):
        key = key if isinstance(key, dict) else json.loads(key)
        found.add((int(re.search(r"t(\d+)$", name)[1]), int(key["id"])))
    return found


def taken_alone(task, target, absent):
    """One bad row has its whole batch looked at closely. So each is sent once more, by itself and the quick way."""
    if target.engine == "duckdb":
        driver = DuckDBDriver(target.database.path)
    else:
        driver = (MySQLDriver if target.is_mysql else PostgresDriver)(target.database)
    taken = []
    with ExitStack() as stack:
        rig = Rig(driver, stack)
        source = stack.enter_context(closing(create_source(read_task(task.path))))
        view = stack.enter_context(closing(source.glance()))
        for table in source.tables():
            number = int(table.name.name[1:])
            for place in {place for each, place, _ in absent if each == number}:
                columns = (table.columns[0], table.columns[1 + place])
                name = columns[1].name
                own = Destination(TableName("shop", table.name.name), columns, ("id",), ("id",), Mode.MIRROR)
                pieces = [rows for part in view.parts(table, ["id", name]) for rows in part()]
                for row in (rows.row(index, own.names) for rows in pieces for index in range(len(rows))):
                    if int(row["id"]) < STREAMED and (number, place, int(row["id"])) in absent:
                        try:
                            rig.apply(own, insert(**row))
                        except BadRow:
                            continue
                        taken.append(f"{columns[1].type} {row[name]!r} went into {target.types[place].declared}")
    return taken


@pytest.mark.parametrize(
    ("source_engine", "target_engine", "only"),
    [
        pytest.param("postgres", "postgres", FEW, marks=pytest.mark.heavy, id="few-postgres-postgres"),
        pytest.param("mariadb", "duckdb", FEW, marks=pytest.mark.heavy, id="few-mariadb-duckdb"),
        *(
            pytest.param(source, target, None, marks=pytest.mark.soak, id=f"all-{source}-{target}")
            for source in ("postgres", "mariadb", "mysql")
            for target in ("postgres", "mariadb", "mysql", "duckdb")
        ),
    ],
)
def test_each_value_arrives_exactly_or_is_refused(source_engine, target_engine, only, open_end, make_task, request):
    source = open_end(source_engine, "source", only)
    target = open_end(target_engine, "target", only)
    source.create([[type_] * len(target.types) for type_ in source.types])
    target.create([target.types] * len(source.types))
    task = make_task(source.database, {"url": target.database.url, "schema": "shop"}, on_bad_row="quarantine")
    refused = refused_columns(task)
    pairs = [(number, place) for number in range(len(source.types)) for place in range(len(target.types))]
    accepted = [pair for pair in pairs if pair not in refused]
    excluded = [[f"c{place}" for each, place in refused if each == number] for number in range(len(source.types))]
    tables = [{"name": f"t{number}", "exclude": names} for number, names in enumerate(excluded)]
    task.edit(tables=tables[:1])
    fill(source, accepted, 0)
    with live(task) as running:
        # The tables join one after another, so that a cycle that starts again for a bad row has only one to write.
        for number in range(len(tables)):
            task.edit(tables=tables[: number + 1])
            running.sync()
            fill(source, [pair for pair in accepted if pair[0] == number], STREAMED)
            running.sync()
        assert not {name: table.reason for name, table in running.tables().items() if table.reason}

    with request.getfixturevalue("target").connect(options=PINNED) as judge:
        changed, absent = compare(source, target, accepted, judge)
    assert not changed, "\n".join(changed)
    assert {(number, row) for number, _, row in absent} == quarantined(target)

    # To refuse everything would be no answer.
    arrived = set(accepted) - {(number, place) for number, place, _ in absent}
    names = {(source.types[number].declared, target.types[place].declared) for number, place in arrived}
    plain_text = {"postgres": "text", "duckdb": "VARCHAR"}.get(target_engine, "longtext")
    has_nul = {"longtext"} if target_engine == "postgres" else set()
    assert {given for given, own in names if own == plain_text} == {each.declared for each in source.types} - has_nul
    if source.is_mysql and not target.is_mysql:
        assert ("bit(1)", target.types[0].declared) in names

    taken = taken_alone(task, target, absent)
    assert not taken, "\n".join(taken)
    print(f"{len(pairs)} pairs, {len(refused)} refused, {len(absent) // 2} bad values")
