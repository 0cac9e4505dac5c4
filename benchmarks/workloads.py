"""What a PostgreSQL source holds at first, and the backlog that it is then given. See the SQL files."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.bench import WORKLOAD
from tests.harness.waiting import wait_until


@dataclass(frozen=True)
class Workload:
    start: str
    backlog: str = ""
    last: str = "orders"
    """The table whose highest id arrives last."""
    divisor: int = 1
    """The statements' size is --rows divided by this."""

    def source(self, bench):
        source = bench.source_server.create_database()
        script = WORKLOAD if self.last == "orders" else Path(__file__).with_name("other_workloads.sql")
        source.script(script.read_text(encoding="utf-8"))
        source.sql("CREATE TABLE marks (id serial PRIMARY KEY)")
        source.sql(self.start.format(bench.rows // self.divisor))
        return source

    def add_backlog(self, bench, source):
        source.sql(self.backlog.format(bench.rows // self.divisor))

    def last_row(self, source):
        """A query that says whether a copy has the last row of the source's backlog."""
        last = source.value(f"SELECT max(id) FROM {self.last}")
        return f"SELECT EXISTS (SELECT FROM {self.last} WHERE id = {last})"


def wait_until_current(source, has_backlog, target):
    """Waits for the backlog, then makes another commit and waits for that, so that no cost is left for later."""
    with source.connect() as writer, target.connect() as reader:
        # A plan made while the copy was empty would scan it at every look, and take a core from the contender.
        reader.execute("SET enable_seqscan = off")

        def wait_for(query):
            wait_until(lambda: reader.execute(query).fetchone()[0], "the copy", timeout=3600, interval=0.02)

        wait_for(has_backlog)
        (mark,) = writer.execute("INSERT INTO marks DEFAULT VALUES RETURNING id").fetchone()
        wait_for(f"SELECT max(id) = {mark} FROM marks")


LOAD = Workload("CALL bulk({})")
BULK = Workload("CALL bulk(0)", "CALL bulk({})")
OLTP = Workload("CALL bulk({})", "CALL oltp({})")
SMALL_TABLES = Workload("CALL make_small_tables()", "CALL change_small_tables({})", "t0", 2)
WIDE_ROWS = Workload("CALL make_wide({})", "CALL change_wide({})", "wide", 25)
LARGE_VALUES = Workload("CALL add_documents({})", "CALL add_documents({})", "documents", 400)
