"""PostgreSQL's own logical replication: the rival."""

import subprocess
import time

from tests.harness.waiting import wait_until


class Subscription:
    """Copies every table of `source` to `target`, which is given the same schema."""

    def __init__(self, source, target, source_url=None):
        self.source = source
        self.target = target
        self._source_url = source_url or source.url
        self.name = f"native_{target.name}"
        dump = [source.server.programs / "pg_dump", "--schema-only", "--no-publications", source.url]
        target.script(subprocess.check_output(dump, encoding="utf-8"))
        source.sql(f"CREATE PUBLICATION {self.name} FOR ALL TABLES")

    def load(self):
        """Subscribes, and leaves the subscription running."""
        is_ready = "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel"
        with self.target.connect() as connection:
            started = time.perf_counter()
            connection.execute(
                f"CREATE SUBSCRIPTION {self.name} CONNECTION '{self._source_url}' PUBLICATION {self.name}"
            )
            wait_until(lambda: connection.execute(is_ready).fetchone()[0], "the load", timeout=3600, interval=0.02)
            return {"seconds": time.perf_counter() - started}

    def drain(self, wait_for_copy):
        with self.target.connect() as connection:
            started = time.perf_counter()
            connection.execute(f"ALTER SUBSCRIPTION {self.name} ENABLE")
            wait_for_copy(self.target)
            return {"seconds": time.perf_counter() - started}

    def stop(self):
        self.target.sql(f"ALTER SUBSCRIPTION {self.name} DISABLE")
        wait_until(lambda: not self.source.slots()[self.name], "the subscription to stop")
