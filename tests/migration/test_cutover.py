import pymysql
import pytest

import tailrace
from tailrace.model.errors import TailraceError
from tailrace.operations import cutover
from tests.harness.compare import assert_equal
from tests.harness.live import live
from tests.servers.mysql import MariaDBServer, MySQLServer
from tests.servers.process import LOOPBACK

APPLICATION = """
    CREATE SEQUENCE invoice_no;
    CREATE SEQUENCE countdown INCREMENT -10 START -5;
    CREATE SEQUENCE unused START 7;
    CREATE TABLE customer (id serial PRIMARY KEY, email text NOT NULL UNIQUE,
                           tier varchar(9) CHECK (tier IN ('basic', 'gold')));
    CREATE TABLE invoice (no text PRIMARY KEY DEFAULT 'INV-' || nextval('invoice_no'),
                          customer int REFERENCES customer);
    CREATE TABLE outbox (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY);
"""
ROWS = """
    INSERT INTO customer (email) VALUES ('a@example.com');
    INSERT INTO invoice (customer) SELECT 1 FROM generate_series(1, 20);
    INSERT INTO outbox SELECT FROM generate_series(1, 500);
    DELETE FROM outbox;
    SELECT nextval('countdown') FROM generate_series(1, 3);
"""
NEXT = "SELECT nextval('invoice_no'), nextval('outbox_id_seq'), nextval('countdown'), nextval('unused')"


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    monkeypatch.setattr(cutover, "QUIET_SECONDS", 0)


@pytest.fixture
def application(source, target):
    source.sql(APPLICATION + ROWS)
    target.sql(APPLICATION)


@pytest.mark.usefixtures("application")
def test_cutover_catches_up_and_takes_the_sources_sequences(task, source, target):
    target.sql("SELECT setval('unused', 900)")
    tailrace.run(task.path, until_caught_up=True)
    source.sql("INSERT INTO customer (email) VALUES ('b@example.com')")
    report = tailrace.cutover(task.path)["targets"]["default"]
    assert_equal(source, target)
    assert (report["left"], report["drift"]) == ([], [])
    assert target.sql(NEXT) == [(21, 501, -35, 7)]
    # The application has now used the target, so the same again must not give its numbers a second time.
    tailrace.cutover(task.path)
    assert target.sql(NEXT) == [(22, 502, -45, 8)]


@pytest.mark.heavy
@pytest.mark.usefixtures("application")
def test_cutover_refuses_until_all_is_applied_and_lists_drift(task, source, target, monkeypatch):
    with live(task) as running:
        with source.connect(autocommit=False) as writer:
            writer.execute("INSERT INTO customer (email) VALUES ('b@example.com')")
            with pytest.raises(TailraceError, match=r"uncommitted changes to public\.customer"):
                tailrace.cutover(task.path)

        with monkeypatch.context() as patched:
            patched.setattr(cutover, "_pause", lambda: source.sql("UPDATE customer SET tier = 'gold'"))
            with pytest.raises(TailraceError, match=r"still being written: public\.customer"):
                tailrace.cutover(task.path)

        source.sql("""
            ALTER TABLE customer ADD frozen bool NOT NULL DEFAULT false;
            CREATE UNIQUE INDEX ON customer (lower(email));
            CREATE TABLE note (id serial PRIMARY KEY);
            CREATE MATERIALIZED VIEW emails AS SELECT email FROM customer;
        """)
        target.sql("ALTER TABLE invoice ADD CHECK (customer < 3)")
        report = tailrace.cutover(task.path)["targets"]["default"]
        assert [left["what"] for left in report["left"]] == ["the rows of materialized view public.emails"]
        assert report["drift"] == [
            "public.customer (frozen): NOT NULL is missing on the target",
            "public.customer (frozen): default is missing on the target: false",
            "public.customer (email): unique key is missing on the target: btree (lower(email))",
            "materialized view public.emails is missing on the target",
            "public.invoice: check is only on the target: CHECK ((customer < 3))",
            "public.note (id): numbering by a sequence is missing on the target",
        ]

        source.sql("INSERT INTO customer (id, email) VALUES (9, 'c@example.com'); INSERT INTO invoice VALUES ('x', 9)")
        running.sync()
        with pytest.raises(TailraceError, match=r"public\.invoice is suspended"):
            tailrace.cutover(task.path)
    source.sql("INSERT INTO outbox SELECT FROM generate_series(1, 3)")
    first, second = tailrace.drop(task.path)["never_applied"]
    assert first == "default: 3 changes to public.outbox"
    assert second.startswith("default: public.invoice is suspended")


@pytest.mark.usefixtures("application")
def test_without_the_source_what_could_not_be_set_is_listed(task, source, target):
    tailrace.run(task.path, until_caught_up=True)
    task.edit(source=f"{source.url}_gone")
    report = tailrace.cutover(task.path)
    assert "does not exist" in report["source_gone"]
    assert report["targets"]["default"]["sequences"] == {"public.customer_id_seq": 2}
    unset = ["countdown", "invoice_no", "outbox_id_seq", "unused"]
    assert [left["what"] for left in report["targets"]["default"]["left"]] == [
        f"the value of public.{n}" for n in unset
    ]


@pytest.mark.heavy
def test_a_source_that_is_down_is_a_failure_unless_the_task_had_caught_up(own_postgres, target, make_task):
    source = own_postgres().create_database()
    source.sql("CREATE TABLE items (id int PRIMARY KEY)")
    task = make_task(source, target)
    with live(task):
        pass
    source.sql("INSERT INTO items VALUES (1)")
    source.server.stop()
    with pytest.raises(TailraceError, match="did not end by catching up"):
        tailrace.cutover(task.path)
    source.server.start()
    tailrace.run(task.path, until_caught_up=True)
    assert tailrace.verify(task.path)["equal"]
    source.server.stop()
    assert tailrace.cutover(task.path)["source_gone"]


@pytest.mark.soak
@pytest.mark.usefixtures("application")
def test_falling_back_by_a_reverse_task(task, source, target, make_task):
    tailrace.run(task.path, until_caught_up=True)
    tailrace.cutover(task.path)
    assert tailrace.drop(task.path)["never_applied"] == []
    back = make_task(target, source, name="back")
    back.run("run", "--from", "now", "--until-caught-up").expect(0)
    target.sql("INSERT INTO invoice (customer) VALUES (1)")
    tailrace.cutover(back.path)
    assert_equal(target, source)
    assert source.value("SELECT nextval('invoice_no')") == 22


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [MariaDBServer, pytest.param(MySQLServer, marks=pytest.mark.soak)])
def test_auto_increment_and_sequences_move_both_ways(kind, cleanup, source, target, make_task):
    server = cleanup.enter_context(kind())
    has_sequences = kind is MariaDBServer
    first = server.create_database()
    second = server.create_database()
    for database in (first, second):
        database.sql("CREATE TABLE outbox (id int AUTO_INCREMENT PRIMARY KEY, n int NOT NULL DEFAULT 1)")
        if has_sequences:
            database.sql("CREATE SEQUENCE invoice_no NOCACHE")
    first.script("INSERT INTO outbox (id) VALUES (5000); DELETE FROM outbox")
    second.sql("ALTER TABLE outbox ALTER n SET DEFAULT 2")
    if has_sequences:
        first.sql("DO SETVAL(invoice_no, 70)")
    target.sql("CREATE SEQUENCE invoice_no; CREATE TABLE outbox (id serial PRIMARY KEY, n int NOT NULL DEFAULT 1)")
    task = make_task(first, targets={"like": second.url, "unlike": {"url": target.url, "schema": "public"}})
    tailrace.run(task.path, until_caught_up=True)
    report = tailrace.cutover(task.path)["targets"]
    assert report["unlike"]["drift"] == []
    (difference,) = report["like"]["drift"]
    assert difference.endswith("outbox (n): default differs: 1 on the source, 2 on the target")
    second.sql("INSERT INTO outbox () VALUES ()")
    assert second.value("SELECT id FROM outbox") == target.value("SELECT nextval('outbox_id_seq')") == 5001
    if has_sequences:
        assert second.value("SELECT NEXTVAL(invoice_no)") == target.value("SELECT nextval('invoice_no')") == 71

    source.sql("CREATE TABLE outbox (id serial PRIMARY KEY, n int); SELECT setval('outbox_id_seq', 9000)")
    back = make_task(source, first, name="back")
    tailrace.run(back.path, until_caught_up=True)
    tailrace.cutover(back.path)
    first.sql("INSERT INTO outbox () VALUES ()")
    assert first.value("SELECT id FROM outbox") == 9001


@pytest.mark.soak
@pytest.mark.usefixtures("application")
def test_a_source_that_has_no_connection_to_spare_is_not_gone(task, source):
    tailrace.run(task.path, until_caught_up=True)
    role = source.server.create_role("CONNECTION LIMIT 0")
    task.edit(source=source.url_with(user=role))
    with pytest.raises(TailraceError, match="too many connections"):
        tailrace.cutover(task.path)


@pytest.mark.soak
@pytest.mark.parametrize("kind", [MariaDBServer, MySQLServer])
def test_cutover_sees_every_mysql_database_of_the_task_and_every_writer(kind, cleanup, target, make_task):
    server = cleanup.enter_context(kind())
    first = server.create_database()
    second = server.create_database()
    for database in (first, second):
        outbox = "outbox (id int AUTO_INCREMENT PRIMARY KEY, n int DEFAULT 3)"
        database.script(f"CREATE TABLE {outbox}; INSERT INTO outbox (id) VALUES (5000); DELETE FROM outbox")
        target.sql(f"CREATE SCHEMA {database.name}; CREATE TABLE {database.name}.outbox (id serial PRIMARY KEY, n int)")
    task = make_task(first, target, tables=["*", f"{second.name}.*"])
    tailrace.run(task.path, until_caught_up=True)
    report = tailrace.cutover(task.path)["targets"]["default"]
    assert report["sequences"] == {f"{database.name}.outbox_id_seq": 5001 for database in (first, second)}
    assert f"{second.name}.outbox (n): default is missing on the target: 3" in report["drift"]

    late = f"INSERT INTO {first.name}.outbox (id) VALUES (1)"
    with pymysql.connect(host=LOOPBACK, port=server.port, user="root") as without_database:
        without_database.cursor().execute(late)
        with pytest.raises(TailraceError, match="uncommitted changes"):
            tailrace.cutover(task.path)
    first.script(f"XA START 'x'; {late}; XA END 'x'; XA PREPARE 'x'")
    with pytest.raises(TailraceError, match="prepared XA"):
        tailrace.cutover(task.path)
