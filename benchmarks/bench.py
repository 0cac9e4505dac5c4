"""What a benchmark is given: fresh servers, tasks, and somewhere to put its figures."""

import tempfile
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from tests.harness.duckdb_file import DuckDBFile
from tests.harness.task import Task
from tests.servers.postgres import PostgresServer

WORKLOAD = Path(__file__).with_name("workload.sql")
BULK_TRANSACTION = 10_000
FULL_SIZE = 1_000_000
SETTINGS = {
    "fsync": "on",
    # No checkpoint should land in one contender's turn and not in another's.
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    # By default a subscription's worker may idle for 5 s before it starts, which would flatter Tailrace.
    "wal_retrieve_retry_interval": "50ms",
}


class Bench(ExitStack):
    """Whatever is entered into it is closed when the benchmark ends."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.tls = False
        self.results = {}
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-bench-")))

    @cached_property
    def source_server(self):
        return self.enter_context(PostgresServer(settings=SETTINGS, tls=self.tls))

    @cached_property
    def target_server(self):
        return self.enter_context(PostgresServer(settings=SETTINGS, tls=self.tls))

    def scaled(self, amount, *, at_least):
        """`amount` at full size, and less in a trial run."""
        return max(at_least, amount * min(self.rows, FULL_SIZE) // FULL_SIZE)

    def orders(self, rows=0):
        """A source database with the workload's procedures, and `rows` orders."""
        source = self.source_server.create_database()
        source.script(WORKLOAD.read_text(encoding="utf-8"))
        source.sql(f"CALL bulk({rows})")
        return source

    def postgres_target(self):
        return self.target_server.create_database()

    def duckdb_target(self):
        return DuckDBFile(self._new_folder() / "replica.duckdb")

    def task(self, source, target, **keys):
        folder = self._new_folder()
        task = Task(folder, {"source": source.url, "target": target.url, **keys}, name=folder.name)
        return self.enter_context(closing(task))

    def settle(self, *databases):
        """Does now the vacuuming and flushing that would otherwise fall into someone's measurement."""
        for database in databases:
            if not isinstance(database, DuckDBFile):
                database.sql("VACUUM ANALYZE")
        for server in (self.source_server, self.target_server):
            server.admin.sql("CHECKPOINT")

    def record(self, label, **figures):
        self.results[label] = figures

    def _new_folder(self):
        return Path(tempfile.mkdtemp(prefix="task", dir=self.folder))
