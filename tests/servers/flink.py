"""Runs Flink SQL in Flink's own cluster of one process."""

import json
import re
import subprocess
from collections import Counter, defaultdict
from decimal import Decimal

from tests.servers import maven
from tests.servers.process import LOOPBACK

VERSION = "2.2.1"
_MODULES = "clients table-api-java-bridge table-planner-loader table-runtime json connector-base connector-files"
_KAFKA = "org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2"
_PROGRAM = """
import java.nio.file.*;
import org.apache.flink.table.api.*;

public class Run {
    public static void main(String[] arguments) throws Exception {
        var tables = TableEnvironment.create(EnvironmentSettings.inStreamingMode());
        try {
            for (var statement : Files.readAllLines(Path.of("statements"))) {
                if (statement.startsWith("SET ")) {
                    var setting = statement.substring(4).split("=");
                    tables.getConfig().set(setting[0], setting[1]);
                } else {
                    tables.executeSql(statement).await();
                }
            }
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }
}
"""
_ADDRESSES = "rest.address rest.bind-address jobmanager.bind-host jobmanager.rpc.address taskmanager.bind-host"
_SETTINGS = {
    **dict.fromkeys([*_ADDRESSES.split(), "taskmanager.host"], LOOPBACK),
    "parallelism.default": 1,
    "restart-strategy.type": "none",
    "heartbeat.timeout": "10 min",
    "pekko.ask.timeout": "5 min",
}


class FlinkFailed(Exception):
    pass


def job(queries):
    """The statements that run some named queries together. Each query gives one column, a JSON array."""
    sink = "CREATE TABLE out_{0} (line STRING) WITH ('connector' = 'print', 'print-identifier' = '{0}')"
    inserts = "".join(f"INSERT INTO out_{name} {query}; " for name, query in queries.items())
    return [*map(sink.format, queries), f"EXECUTE STATEMENT SET BEGIN {inserts} END"]


def final_rows(folder, statements):
    """Counts the rows that each query ends with. A statement may also be `SET name=value`."""
    output = _run(folder, [*(f"SET {name}={value}" for name, value in _SETTINGS.items()), *statements])
    rows = defaultdict(Counter)
    for name, sign, line in re.findall(r"^(\w+)> ([-+])[IUD]\[(.*)\]$", output, re.MULTILINE):
        rows[name][tuple(json.loads(line, parse_float=Decimal))] += 1 if sign == "+" else -1
    # A negative count stays, since it means that Flink took back a row that it never had.
    return {name: {row: count for row, count in counts.items() if count} for name, counts in rows.items()}


def _run(folder, statements):
    (folder / "Run.java").write_text(_PROGRAM)
    (folder / "statements").write_text("".join(" ".join(statement.split()) + "\n" for statement in statements))
    class_path = maven.class_path(*(f"org.apache.flink:flink-{name}:{VERSION}" for name in _MODULES.split()), _KAFKA)
    java = ["java", "-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
    options = ["-Dfile.encoding=UTF-8", f"-Djava.io.tmpdir={folder}", "--add-opens=java.base/java.util=ALL-UNNAMED"]
    command = [*java, *options, "-cp", class_path, "Run.java"]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=600)
    if done.returncode:
        raise FlinkFailed("\n".join(line[:1000] for line in done.stderr.splitlines() if not line.startswith("\t")))
    return done.stdout
