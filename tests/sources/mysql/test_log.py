"""What can happen to the binlog, and in it."""

import struct
from collections import Counter
from contextlib import closing

import pytest

from tailrace.conformance.source_suite.follower import Follower, load, publish, replay, table_named
from tailrace.model.batch import Op
from tailrace.model.errors import Gap, TableError, TailraceError, Transient, UsageError
from tailrace.sources.mysql import read_view, snapshot, transactions
from tailrace.sources.mysql.place import Place
from tests.harness.waiting import wait_until

ON_MYSQL = pytest.mark.parametrize("engine", [pytest.param("mysql", marks=pytest.mark.heavy)])
ON_MARIADB = pytest.mark.parametrize("engine", ["mariadb"])


@pytest.fixture(autouse=True)
def items(database):
    database.sql("CREATE TABLE items (id int PRIMARY KEY, body longtext)")


def summary(changes):
    return [(change.op, (change.new or change.old).get("id")) for change in changes]


def inserted(*ids):
    return [(Op.INSERT, str(id_)) for id_ in ids]


def prepare_xa(database, name, statement):
    database.script(f"XA START '{name}'; {statement}; XA END '{name}'; XA PREPARE '{name}'")


def finish_xa(database, verb, name):
    def finished():
        try:
            database.sql(f"XA {verb} '{name}'")
        except database.transient_errors:  # Until the server has seen its connection go.
            return False
        return True

    wait_until(finished, f"XA {verb}")


def test_a_prepared_transaction_arrives_at_its_commit_after_a_restart(database, follow):
    first = follow()
    prepare_xa(database, "kept", "INSERT INTO items VALUES (1, 'x')")
    prepare_xa(database, "undone", "INSERT INTO items VALUES (2, 'x')")
    database.sql("INSERT INTO items VALUES (3, 'x')")
    assert summary(first.catch_up()) == inserted(3)
    first.close()
    second = follow(first.position)
    assert second.catch_up() == []
    finish_xa(database, "ROLLBACK", "undone")
    finish_xa(database, "COMMIT", "kept")
    assert summary(second.catch_up()) == inserted(1)
    assert Place.of(second.position).number == int(second.position.mark)


def test_a_prepared_transaction_that_was_not_seen_or_not_held_raises_a_doubt(database, follow, monkeypatch):
    prepare_xa(database, "early", "INSERT INTO items VALUES (1, 'x')")
    follower = follow()
    finish_xa(database, "COMMIT", "early")
    assert summary(follower.catch_up()) == [(Op.STALE, None)]
    monkeypatch.setattr(transactions, "PREPARED_BYTES", 1000)
    prepare_xa(database, "large", "INSERT INTO items VALUES (2, repeat('x', 2000))")
    assert follower.catch_up() == []
    finish_xa(database, "COMMIT", "large")
    assert summary(follower.catch_up()) == [(Op.STALE, None)]


@ON_MARIADB  # MySQL leaves the undone rows out of its log.
def test_rows_that_were_handed_over_and_then_rolled_back_raise_a_doubt(database, follow, monkeypatch):
    monkeypatch.setattr("tailrace.sources.mysql.stream._READ_BYTES", 10_000)
    database.sql("CREATE TABLE notes (id int PRIMARY KEY) ENGINE = MyISAM")
    follower = follow()
    rows = "".join(f"INSERT INTO items VALUES ({id_}, repeat('x', 20000));" for id_ in range(5))
    database.script(
        f"""BEGIN; INSERT INTO items VALUES (9, ''); SAVEPOINT a; {rows}
            INSERT INTO notes VALUES (1); ROLLBACK TO A; COMMIT"""
    )
    changes = [change for change in follower.catch_up() if change.table.endswith("items")]
    assert changes[-1].op is Op.STALE
    assert changes[-1].mark == changes[0].mark


def test_a_write_that_is_logged_as_a_statement_raises_a_doubt(database, follow, caplog):
    follower = follow()
    with database.server.create_database() as other:
        other.script("CREATE TABLE t (id int); SET binlog_format = STATEMENT; INSERT INTO t VALUES (1)")
        assert follower.catch_up() == []
        assert f"{other.name} is logged by statements" in caplog.text
        other.script(f"SET binlog_format = STATEMENT; INSERT INTO {database.name}.items VALUES (1, 'x')")
    database.script("SET binlog_format = STATEMENT; UPDATE items SET id = id + 1")
    assert summary(follower.catch_up()) == [(Op.STALE, None)] * 2


def test_rows_logged_without_names_raise_a_doubt(database, follow, set_global):
    follower = follow()
    set_global("binlog_row_metadata", "MINIMAL")
    database.sql("INSERT INTO items VALUES (1, 'x')")
    assert summary(follower.catch_up()) == [(Op.STALE, None)]


def test_compressed_events_are_read(database, follow, set_global):
    follower, script = (
        follow(),
        "INSERT INTO items VALUES (1, repeat('x', 9000)), (2, ''); UPDATE items SET id = id + 10;",
    )
    script += f"DELETE FROM items WHERE id = 11; TRUNCATE /* {'long ' * 100} */ items"
    before = database.sql("SHOW BINARY LOGS")[-1][1]
    if database.server.engine == "mariadb":
        set_global("log_bin_compress", 1)
    else:
        script = "SET binlog_transaction_compression = ON;" + script
    database.script(script)
    assert database.sql("SHOW BINARY LOGS")[-1][1] - before < 9000
    changes = follower.catch_up()
    updates = [(Op.UPDATE, "11"), (Op.UPDATE, "12"), (Op.DELETE, "11"), (Op.TRUNCATE, None)]
    assert summary(changes) == inserted(1, 2) + updates
    assert changes[2].new["body"] == "x" * 9000


def test_partial_images_leave_cells_missing(database, follow):
    database.sql("INSERT INTO items VALUES (1, 'x')")
    follower = follow()
    moves = "UPDATE items SET id = id + 1;" * 60
    database.script(f"SET binlog_row_image = MINIMAL; UPDATE items SET body = NULL; {moves} DELETE FROM items")
    images = [(change.old, change.new) for change in follower.catch_up()]
    moved = [({"id": str(id_)}, {"id": str(id_ + 1)}) for id_ in range(1, 61)]
    assert images == [({"id": "1"}, {"id": "1", "body": None}), *moved, ({"id": "61"}, {})]


@ON_MYSQL
def test_a_partial_json_update_raises_a_doubt(database, follow):
    database.sql("CREATE TABLE docs (id int PRIMARY KEY, doc json)")
    database.sql("INSERT INTO docs VALUES (1, JSON_OBJECT('a', 1, 'b', repeat('x', 100)))")
    follower = follow()
    database.script("SET binlog_row_value_options = PARTIAL_JSON; UPDATE docs SET doc = JSON_SET(doc, '$.a', 2)")
    assert summary(follower.catch_up()) == [(Op.STALE, None)]


@ON_MYSQL
def test_tagged_gtids_and_functional_indexes(database, follow, open_source):
    database.sql("CREATE INDEX doubled ON items ((id * 2))")
    first = follow()
    database.script("SET gtid_next = 'AUTOMATIC:batch_7'; INSERT INTO items VALUES (1, 'x')")
    assert summary(first.catch_up()) == inserted(1)
    assert first.chunks[-1].batches[0].signature == table_named(open_source(database.url), "items").signature
    first.close()
    database.script("FLUSH BINARY LOGS; SET gtid_next = 'AUTOMATIC:batch_7'; INSERT INTO items VALUES (2, 'x')")
    second = follow(first.position)
    assert summary(second.catch_up()) == inserted(2)
    assert open_source(database.url).locate(second.position.mark, [], None) == second.position


@ON_MYSQL
def test_without_gtids_positions_are_files_and_offsets(database, follow, open_source, turn_gtids_off):
    source = open_source(database.url)
    with_gtids = source.head()
    turn_gtids_off()
    with pytest.raises(Gap, match="gtid_mode"):
        source.changes(with_gtids)
    first, start = follow(), source.head()
    database.script("INSERT INTO items VALUES (1, 'x'); FLUSH BINARY LOGS")
    assert summary(first.catch_up()) == inserted(1)
    first.close()
    table = table_named(source, "items")
    with closing(source.snapshot()) as taken:
        database.sql("INSERT INTO items VALUES (2, 'x')")
        rows = load(taken, table)
    assert taken.position == first.position
    with closing(follow(first.position)) as second:
        assert replay(table, rows, second.catch_up()) == Counter([("1", "x"), ("2", "x")])
    database.server.purge_log()
    assert source.health(start).headroom_seconds == 0
    with pytest.raises(Gap, match="purged"):
        source.changes(start)


def test_a_snapshot_under_lock_gives_way_to_an_open_writer(database, open_source, monkeypatch):
    for lock_free in ("_between_commits", "_at_log_position"):
        monkeypatch.setattr(snapshot.MySQLSnapshot, lock_free, lambda *_: None)
    source = open_source(database.url)
    with database.connect(autocommit=False) as writer:
        writer.cursor().execute("INSERT INTO items VALUES (1, 'x')")
        with pytest.raises(Transient, match="open transaction"):
            source.snapshot()
        writer.commit()
    with closing(source.snapshot()) as taken:
        assert taken.position == source.head()
        database.sql("INSERT INTO items VALUES (2, 'x')")
        assert load(taken, table_named(source, "items")) == {("1", "x"): 1}


def test_a_load_in_ranges_survives_an_abandoned_part_and_holds_no_lock_afterwards(database, open_source, monkeypatch):
    monkeypatch.setattr(read_view, "_ROWS_PER_PART", 2)
    monkeypatch.setattr(snapshot, "_CONNECTIONS", 1)
    monkeypatch.setattr("tailrace.drivers.mysql.rows.CHUNK_BYTES", 1000)
    ids = [-(2**31), *range(12), 2**31 - 1]
    database.script(
        f"INSERT INTO items VALUES {', '.join(f'({n}, repeat(0, 300000))' for n in ids)}; ANALYZE TABLE items"
    )
    source = open_source(database.url)
    table = table_named(source, "items")
    with closing(source.snapshot()) as taken:
        database.sql("DELETE FROM items")
        parts = taken.parts(table, table.layout)
        assert len(parts) > 1
        for part in parts:
            next(part(), None)
        assert sorted(int(row[0]) for row in load(taken, table).elements()) == ids
        database.script("SET lock_wait_timeout = 20; DROP TABLE items")


def test_a_reset_log_is_a_gap_even_once_it_has_grown_past_the_position(database, follow, open_source):
    source = open_source(database.url)
    reset = "RESET MASTER" if database.server.engine == "mariadb" else "RESET BINARY LOGS AND GTIDS"

    def start_over():
        readers = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"
        wait_until(lambda: not database.sql(readers), "readers to leave")
        database.sql(reset)

    start_over()
    database.sql("INSERT INTO items VALUES (0, 'x')")
    position = source.head()
    wait_until(lambda: database.value("SELECT unix_timestamp()") > Place.of(position).created, "the next second")
    start_over()
    with pytest.raises(Gap, match="reset"):
        source.changes(position)
    database.script("".join(f"INSERT INTO items VALUES ({id_}, 'x');" for id_ in range(1, 5)))
    with pytest.raises(Gap, match="reset"):
        source.changes(position)


def test_a_cut_inside_a_transaction_is_transient_and_the_whole_of_it_comes_again(
    database, open_source, follow, proxy_to
):
    proxy = proxy_to(database)
    source = open_source(database.url_with(port=proxy.port) + "?ssl_mode=disabled")
    with closing(Follower(source, source.head())) as first:
        proxy.cut_at(b"cut here")
        database.sql("INSERT INTO items VALUES (1, repeat('x', 900000)), (2, 'cut here'), (3, 'x')")
        with pytest.raises(Transient):
            first.catch_up()
    assert summary(follow(first.position).catch_up()) == inserted(1, 2, 3)


@ON_MARIADB
def test_an_unknown_or_damaged_event_stops_before_the_position_moves(database, follow):
    database.sql("FLUSH BINARY LOGS")
    first = follow()
    first.close()
    database.sql("INSERT INTO items VALUES (1, 'intact')")
    start = Place.of(first.position)
    path = database.server.folder / "data" / start.file
    with path.open("r+b") as file:
        file.seek(path.read_bytes().rindex(b"intact"))
        file.write(b"broken")
    with pytest.raises(Gap, match="checksum"):
        follow(first.position).catch_up()
    database.server.purge_log()

    reader = transactions.Transactions(start, start.server, lambda _: None, lambda _: None)
    events = [(0, 162, 1, 0, 0, 0, struct.pack("<QIB", start.number + 1, 0, 0)), (0, 99, 1, 0, 0, 0, b"")]
    with pytest.raises(TailraceError, match=r"unknown .* type 99"):
        reader.follow(iter(events), 1000)
    assert reader.take(1000) == ([], None)


def test_bytes_that_are_no_character_are_refused_by_name(database, follow, open_source):
    database.sql("CREATE TABLE words (id int PRIMARY KEY, word varchar(5) CHARACTER SET cp1251)")
    follower, source = follow(), open_source(database.url)
    database.sql("INSERT INTO words VALUES (1, _cp1251 X'98')")
    assert follower.catch_up()[-1].op is Op.STALE
    with closing(source.snapshot()) as taken, pytest.raises(TableError, match=r"word.*98"):
        load(taken, table_named(source, "words"))


def test_only_what_can_cascade_raises_a_doubt_also_from_another_database(database, follow, engine):
    with database.server.create_database() as other:
        other.script("CREATE TABLE teams (id int PRIMARY KEY, name text); INSERT INTO teams VALUES (1, ''), (2, '')")
        key = f"FOREIGN KEY (team) REFERENCES {other.name}.teams (id) ON UPDATE CASCADE"
        follower = follow()
        database.sql(f"CREATE TABLE players (team int, {key})")
        other.script("UPDATE teams SET name = 'x'; DELETE FROM teams WHERE id = 2")
        other.script("SET foreign_key_checks = 0; UPDATE teams SET id = 3")
        assert follower.catch_up() == []
        other.sql("UPDATE teams SET id = 4")
        # MySQL 9 logs the children's own changes, and there are no players.
        expected = [] if engine == "mysql9" else [(f"{database.name}.players", Op.STALE)]
        assert [(change.table, change.op) for change in follower.catch_up()] == expected


def test_control_tables_are_neither_listed_nor_streamed(database, follow, open_source):
    follower = follow()
    database.script("CREATE TABLE tailrace_status (id int); INSERT INTO tailrace_status VALUES (1)")
    assert follower.catch_up() == []
    assert [table.name.name for table in open_source(database.url).tables()] == ["items"]


def test_a_table_that_was_passed_over_for_a_while_does_not_come_back_harmlessly(database, open_source):
    source = open_source(database.url)
    (before,) = publish(source, "items")
    publish(source)
    (after,) = publish(source, "items")
    assert source.harmless(before, after) is None
    assert source.harmless(after, before)  # As a new process sees it, which reads the log again.


def test_locate_takes_gtids_and_a_file_with_an_offset(database, follow, open_source):
    source = open_source(database.url)
    place = Place.of(source.head())
    database.script("INSERT INTO items VALUES (1, 'x'); FLUSH BINARY LOGS; INSERT INTO items VALUES (2, 'x')")
    for start in (place.gtids, f"{place.file}:{place.offset}"):
        with closing(follow(source.locate(start, [], None))) as follower:
            assert summary(follower.catch_up()) == inserted(1, 2)
    for wrong in (f"{place.file}:{place.offset + 1}", place.gtids + "000", "9" * 20, "other.000001:4"):
        with pytest.raises(TailraceError, match="binlog"):
            source.locate(wrong, [], None)
    for nonsense in ("0-1", "1/2", "'", ",", "0-1-" + "9" * 30):
        with pytest.raises(UsageError):
            source.locate(nonsense, [], None)


def test_reader_and_health(database, follow, open_source, set_global):
    set_global("binlog_expire_logs_seconds", 500_000)
    source, follower = open_source(database.url), follow()
    assert source.reader() and not open_source(database.url, "another").reader()
    with pytest.raises(Transient, match="Another copy"):
        source.changes(follower.position)
    before = source.health(follower.position)
    database.script("INSERT INTO items VALUES (1, repeat('x', 50000)); FLUSH BINARY LOGS")
    behind = source.health(follower.position)
    assert 50_000 < behind.unread_bytes < 60_000 and 50_000 < behind.written_bytes - before.written_bytes < 60_000
    assert 499_000 < behind.headroom_seconds <= 500_000
    database.sql("INSERT INTO items VALUES (2, 'x')")
    follower.catch_up()
    assert source.health(follower.position).unread_bytes < 200
    follower.close()
    wait_until(lambda: not source.reader(), "the lock to be free")


@ON_MYSQL
def test_a_backlog_of_small_transactions_is_read_at_once_under_tls(database, open_source, cleanup):
    source = open_source(database.url + "?ssl_mode=required")
    stream = cleanup.enter_context(closing(source.changes(source.head())))
    for number in range(100):
        database.sql("INSERT INTO items VALUES (%s, 'x')", [number])
    senders = "SELECT state FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"
    wait_until(lambda: all("has sent all" in state for (state,) in database.server.admin.sql(senders)), "the log")
    reads = rows = 0
    while rows < 100:
        rows += sum(map(len, stream.read(0.001).batches))
        reads += bool(rows)
    assert reads <= 5
