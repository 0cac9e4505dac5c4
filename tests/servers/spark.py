"""Spark with Iceberg and Delta Lake, in a process of its own that answers SQL."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from tests.harness.waiting import wait_until
from tests.servers import maven, programs
from tests.servers.process import LOOPBACK, OFFLINE_ENVIRONMENT, free_port

_PYSPARK = "pyspark==4.1.4"
_ICEBERG = "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0"
_DELTA = "io.delta:delta-spark_4.1_2.13:4.4.1"
_IN_SPARK = (
    "com.fasterxml.jackson.core:*",
    "org.apache.hadoop:*",
    "org.apache.logging.log4j:*",
    "org.apache.parquet:*",
    "org.roaringbitmap:*",
    "org.scala-lang:*",
    "org.slf4j:*",
)
"""Delta depends on these, and Spark has its own versions of them."""
_EXTENSIONS = (
    "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    "io.delta.sql.DeltaSparkSessionExtension",
)


class SparkError(Exception):
    """Spark refused a statement."""


def _library():
    """Returns a folder that holds PySpark, which is too large for the `dev` extra."""
    folder = programs.cache_folder() / _PYSPARK.replace("==", "-")
    with FileLock(programs.cache_folder() / "pyspark.lock"):
        if not (folder / ".complete").exists():
            programs._install([sys.executable, "-m", "pip", "install", "--upgrade", "--target", folder, _PYSPARK])
            (folder / ".complete").touch()
    return folder


class Spark:
    """Use it in a `with` statement. `settings` are Spark's own, and replace the defaults here."""

    def __init__(self, settings=None):
        self._settings = settings or {}

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="tailrace-spark-")
        self._log = Path(self._scratch.name, "spark.log")
        settings = {
            "spark.master": "local[*]",
            "spark.ui.enabled": "false",
            "spark.driver.bindAddress": LOOPBACK,
            "spark.driver.host": LOOPBACK,
            "spark.driver.memory": "1g",
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ReservedCodeCacheSize=256m",
            "spark.driver.extraClassPath": f"{maven.jar(_ICEBERG)}:{maven.class_path(_DELTA, without=_IN_SPARK)}",
            "spark.local.dir": self._scratch.name,
            "spark.hadoop.hive.exec.scratchdir": f"{self._scratch.name}/hive",
            "spark.hadoop.hive.exec.local.scratchdir": f"{self._scratch.name}/hive-local",
            "spark.sql.extensions": ",".join(_EXTENSIONS),
            "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
            "spark.databricks.delta.snapshotPartitions": "1",
            "spark.sql.session.timeZone": "UTC",
            "spark.sql.shuffle.partitions": str(os.cpu_count()),
            **self._settings,
        }
        environment = {**os.environ, **OFFLINE_ENVIRONMENT, "PYTHONPATH": str(_library()), "SPARK_LOCAL_IP": LOOPBACK}
        environment["PYSPARK_PYTHON"] = sys.executable
        command = [sys.executable, "-P", Path(__file__).with_name("spark_session.py"), json.dumps(settings)]
        with self._log.open("wb") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, cwd=self._scratch.name, env=environment, text=True, **streams)
        return self

    def __exit__(self, *_):
        try:
            # The session ends with its input.
            self._process.communicate(timeout=60)
        finally:
            self._process.kill()
            self._scratch.cleanup()

    def sql(self, statement):
        """Returns rows as tuples. A value that JSON lacks comes as Python's text for it."""
        print(json.dumps(statement), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise SparkError(f"Spark has ended:\n{self._log.read_text()[-3000:]}")
        answer = json.loads(line)
        if "error" in answer:
            raise SparkError(answer["error"])
        return [tuple(row) for row in answer["rows"]]

    def add_catalog(self, name, **properties):
        """Makes an Iceberg catalog known. A lake without one is `type="hadoop"`, with its URL as `warehouse`."""
        self.sql(f"SET spark.sql.catalog.{name}=org.apache.iceberg.spark.SparkCatalog")
        for key, value in {"cache-enabled": "false", **properties}.items():
            self.sql(f"SET `spark.sql.catalog.{name}.{key}`=`{value}`")


class SparkThriftServer(Spark):
    """Spark with a metastore of its own, which also answers Hive's protocol at `url`."""

    def __init__(self, settings=None):
        self.port = free_port()
        self.url = f"sql+hive://tester@{LOOPBACK}:{self.port}/default"
        server = {
            "spark.sql.catalogImplementation": "hive",
            "spark.hadoop.hive.server2.thrift.bind.host": LOOPBACK,
            "spark.hadoop.hive.server2.thrift.port": str(self.port),
        }
        super().__init__(server | (settings or {}))

    def __enter__(self):
        super().__enter__()
        try:
            self.sql("SHOW TABLES")
            wait_until(self._is_listening, lambda: self._log.read_text()[-3000:], timeout=300)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0
