"""MariaDB's binlog: decoding beside python-mysql-replication, and MariaDB to MariaDB beside its own replica."""

import time
from contextlib import closing
from functools import partial

from pymysqlreplication import BinLogStreamReader
from pymysqlreplication.row_event import DeleteRowsEvent, UpdateRowsEvent, WriteRowsEvent

from benchmarks.bench import BULK_TRANSACTION
from benchmarks.usage import measure_until
from tailrace.model.connector import Endpoint, Options
from tailrace.sources.mysql import MARIADB
from tests.harness.waiting import wait_until
from tests.servers.mysql import MariaDBServer
from tests.servers.mysql_database import MySQLDatabase
from tests.servers.process import LOOPBACK

PEER_ROWS = 30_000
"""python-mysql-replication reads only this many, as its rate does not depend on the amount."""
COPY_SETTINGS = {
    "innodb-flush-log-at-trx-commit": 1,
    "innodb-buffer-pool-size": "1G",
    "innodb-log-file-size": "512M",
    "skip-log-bin": None,
}
TABLE = """
    CREATE TABLE orders (
        id bigint PRIMARY KEY, customer_id int NOT NULL, status varchar(10) NOT NULL, amount decimal(12,2), qty int,
        price double, paid bool, ordered_on date, updated_at timestamp(6) NULL, ref char(32), city varchar(40),
        note text
    )
"""
ORDER = """
    {0}, ({0} * 7919) % 100000, elt(1 + {0} % 4, 'new', 'paid', 'shipped', 'closed'), ({0} % 1000000) / 100, {0} % 50,
    {0} * 0.37, {0} % 2, '2020-01-01' + INTERVAL {0} % 2000 DAY, from_unixtime(1700000000 + {0} * 1.000003), md5({0}),
    concat('city-', {0} % 500), IF({0} % 10 > 0, concat(md5({0} + 1), ' über'), NULL)
"""


def bulk(source, first, count):
    for start in range(first, first + count, BULK_TRANSACTION):
        source.sql(
            f"INSERT INTO orders SELECT {ORDER.format('seq')} FROM seq_{start}_to_{start + BULK_TRANSACTION - 1}"
        )


def small_transactions(source, first, count):
    """Of five changes each: two inserts, two updates and a delete, by key."""
    source.sql(
        f"""BEGIN NOT ATOMIC FOR n IN 0 .. {count // 5 - 1} DO
            START TRANSACTION;
            INSERT INTO orders VALUES ({ORDER.format(f"({first} + 2 * n)")});
            INSERT INTO orders VALUES ({ORDER.format(f"({first} + 2 * n + 1)")});
            UPDATE orders SET status = 'paid', qty = qty + 1 WHERE id = 3 * n + 1;
            UPDATE orders SET amount = amount + 1 WHERE id = 3 * n + 2;
            DELETE FROM orders WHERE id = 3 * n + 3;
            COMMIT;
        END FOR; END"""
    )


def decode_ours(reader, start):
    head = reader.head()
    rows = 0
    began = time.perf_counter()
    with closing(reader.changes(start)) as stream:
        while start < head:
            chunk = stream.read(0.05)
            rows = rows + sum(map(len, chunk.batches))
            start = chunk.position or start
    return rows, time.perf_counter() - began


def decode_theirs(source, file, offset):
    login = {"host": LOOPBACK, "port": source.server.port, "user": "root"}
    events = [WriteRowsEvent, UpdateRowsEvent, DeleteRowsEvent]
    rows = 0
    began = time.perf_counter()
    with closing(
        BinLogStreamReader(login, 9999, resume_stream=True, log_file=file, log_pos=offset, only_events=events)
    ) as stream:
        for event in stream:
            rows += len(event.rows)
            if rows >= PEER_ROWS:
                break
    return rows, time.perf_counter() - began


def wait_until_current(source, last_id, copy):
    """Waits for the backlog, then makes another commit and waits for that, so that no cost is left for later."""
    with source.connect() as writer, copy.connect() as reader:

        def has(table, id_):
            with reader.cursor() as cursor:
                return cursor.execute(f"SELECT 1 FROM {table} WHERE id = {id_}")

        wait_until(lambda: has("orders", last_id), "the backlog", timeout=3600, interval=0.02)
        with writer.cursor() as cursor:
            cursor.execute("INSERT INTO marks VALUES ()")
            wait_until(lambda: has("marks", cursor.lastrowid), "the later commit", timeout=3600, interval=0.02)


def drain(replica, wait):
    began = time.perf_counter()
    replica.sql("START REPLICA")
    wait()
    seconds = time.perf_counter() - began
    replica.sql("STOP REPLICA")
    return seconds


def catch_up(replica, source):
    goal = source.value("SELECT @@gtid_binlog_pos")
    drain(replica, lambda: replica.sql("SELECT master_gtid_wait(%s, 3600)", [goal]))


def compare_decoders(bench, name, source, reader, start, file, offset):
    rows, seconds = decode_ours(reader, start)
    assert rows == bench.rows
    their_rows, their_seconds = decode_theirs(source, file, offset)
    peer = their_rows / their_seconds
    bench.record(f"{name}: python-mysql-replication decodes", rows_a_second=round(peer))
    ours = rows / seconds
    bench.record(f"{name}: Tailrace decodes", rows_a_second=round(ours), speed_against_peer=ours / peer)


def run(bench):
    primary = bench.enter_context(MariaDBServer(settings={"innodb-buffer-pool-size": "1G"}))
    replica, own = (bench.enter_context(MariaDBServer(settings=COPY_SETTINGS)) for _ in range(2))
    replica.replicate(primary, "")
    replica.admin.sql("STOP REPLICA")
    source = primary.create_database()
    target = own.create_database()
    native_copy = MySQLDatabase(replica, source.name)
    source.sql(TABLE)
    source.sql("CREATE TABLE marks (id int AUTO_INCREMENT PRIMARY KEY)")
    catch_up(replica.admin, source)
    task = bench.task(source, target)
    task.catch_up()
    reader = bench.enter_context(closing(MARIADB.create(Endpoint(source.url, Options(), "decoding"))))
    rows = bench.rows
    for name, write, first in (("bulk inserts", bulk, 1), ("small transactions", small_transactions, rows + 1)):
        start = reader.head()
        file, offset, *_ = source.sql("SHOW MASTER STATUS")[0]
        write(source, first, rows)
        compare_decoders(bench, name, source, reader, start, file, offset)
        arrival = partial(wait_until_current, source, source.value("SELECT max(id) FROM orders"))
        native = drain(replica.admin, partial(arrival, native_copy))
        bench.record(f"{name}: MariaDB's replica", rows_a_second=round(rows / native), seconds=native)
        usage = measure_until(task, partial(arrival, target))
        bench.record(
            f"{name}: Tailrace into MariaDB",
            rows_a_second=round(rows / usage["seconds"]),
            speed_against_peer=native / usage["seconds"],
            rows_per_CPU_second=round(rows / usage["CPU_seconds"]),
            **usage,
        )
    copies = (source, target, native_copy)
    assert len({copy.sql("CHECKSUM TABLE orders")[0][1] for copy in copies}) == 1, "The copies differ"
