"""What a PostgreSQL source holds at first, and the backlog that it is then given. See the SQL files."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.bench import WORKLOAD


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
        source.sql(self.start.format(bench.rows // self.divisor))
        return source

    def add_backlog(self, bench, source):
        source.sql(self.backlog.format(bench.rows // self.divisor))


LOAD = Workload("CALL bulk({})")
BULK = Workload("CALL bulk(0)", "CALL bulk({})")
OLTP = Workload("CALL bulk({})", "CALL oltp({})")
SMALL_TABLES = Workload("CALL make_small_tables()", "CALL change_small_tables({})", "t0", 2)
WIDE_ROWS = Workload("CALL make_wide({})", "CALL change_wide({})", "wide", 25)
LARGE_VALUES = Workload("CALL add_documents({})", "CALL add_documents({})", "documents", 400)
