"""Real Debezium, in its embedded engine, reading a PostgreSQL or MySQL test database."""

import json

from tests.harness.waiting import wait_until
from tests.servers import kafka_programs
from tests.servers.mysql_database import MySQLDatabase
from tests.servers.process import LOOPBACK, Server

PARTITIONS = 7
_PROGRAM = """
import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.*;
import java.util.*;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.storage.*;

public class Run {
    static long count, started;

    public static void main(String[] arguments) throws Exception {
        var settings = new Properties();
        settings.load(new FileReader("debezium.properties"));
        var out = new PrintStream(new FileOutputStream("output.jsonl"), true);
        long goal = Long.parseLong(arguments[0]);
        (goal > 0 ? discarding(settings, out, goal) : recording(settings, out, arguments[1])).run();
    }

    static Runnable discarding(Properties settings, PrintStream out, long goal) {
        return DebeziumEngine.create(Json.class).using(settings).notifying((events, committer) -> {
            if (started == 0) started = System.nanoTime();
            for (var event : events) {
                if (event.value() != null && ++count == goal) out.println((System.nanoTime() - started) / 1e9);
                committer.markProcessed(event);
            }
            committer.markBatchFinished();
        }).build();
    }

    static Runnable recording(Properties settings, PrintStream out, String registry) {
        Map<String, Converter[]> formats = Map.of(
            "json", pair(new JsonConverter(), new JsonConverter(), Map.of("schemas.enable", "false")),
            "json_schemas", pair(new JsonConverter(), new JsonConverter(), Map.of("schemas.enable", "true")),
            "avro", pair(new io.confluent.connect.avro.AvroConverter(), new io.confluent.connect.avro.AvroConverter(),
                         Map.of("schema.registry.url", registry)));
        return DebeziumEngine.create(Connect.class).using(settings).notifying((events, committer) -> {
            for (var event : events) {
                var record = event.value();
                var topic = record.topic();
                var headers = new StringJoiner(",");
                for (var header : record.headers()) {
                    var plain = new SimpleHeaderConverter();
                    var value = plain.fromConnectHeader(topic, "", header.schema(), header.value());
                    headers.add("\\"" + header.key() + "\\":" + hex(value));
                }
                formats.forEach((format, converters) -> {
                    var key = converters[0].fromConnectData(topic, record.keySchema(), record.key());
                    var value = converters[1].fromConnectData(topic, record.valueSchema(), record.value());
                    var partition = key == null ? null : BuiltInPartitioner.partitionForKey(key, PARTITIONS);
                    out.println("[\\"" + format + "\\",\\"" + topic + "\\"," + partition + "," + hex(key) + ","
                                + hex(value) + ",{" + headers + "}]");
                });
                committer.markProcessed(event);
            }
            committer.markBatchFinished();
        }).build();
    }

    static Converter[] pair(Converter keys, Converter values, Map<String, String> settings) {
        keys.configure(settings, true);
        values.configure(settings, false);
        return new Converter[] {keys, values};
    }

    static String hex(byte[] value) {
        return value == null ? "null" : "\\"" + HexFormat.of().formatHex(value) + "\\"";
    }
}
""".replace("PARTITIONS", str(PARTITIONS))
_JARS = (
    "debezium-api debezium-config debezium-connect-plugins debezium-connector-common debezium-connector-postgres "
    "debezium-embedded debezium-openlineage debezium-util debezium-storage-file connect- kafka-clients postgresql- "
    "jackson- slf4j-api maven-artifact classgraph jakarta.ws sketches- avro- common-utils kafka-avro "
    "kafka-connect-avro kafka-schema guava- commons-compress swagger-annotations-1 protobuf-java-3 "
    "debezium-connector-binlog debezium-connector-mysql debezium-ddl-parser debezium-storage-kafka antlr4-runtime "
    "mysql- zstd-jni lz4-java log4j-"
)


def class_path():
    folder = kafka_programs.debezium_jars()
    return ":".join(str(jar) for name in _JARS.split() for jar in sorted(folder.glob(f"{name}*.jar")))


def _connection(database):
    if isinstance(database, MySQLDatabase):
        return {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.user": "root",
            "database.server.id": 54321,
            "database.include.list": database.name,
            "schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory",
            "include.schema.changes": "false",
        }
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.user": "postgres",
        "database.dbname": database.name,
        "plugin.name": "pgoutput",
        "slot.name": f"debezium_{database.name}",
    }


class Debezium(Server):
    """Records every message in each format; or, given `discard`, turns so many into JSON and throws them away."""

    def __init__(self, database, *, registry="", discard=0, settings=None):
        super().__init__()
        self._arguments, self._output = [str(discard), registry], self.folder / "output.jsonl"
        # As a rival it has Java's defaults. As an oracle it needs only to start quickly.
        self._tuning = [] if discard else ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        self._settings = {
            "name": "oracle",
            "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
            "database.hostname": LOOPBACK,
            "database.port": database.server.port,
            "topic.prefix": "shop",
            **_connection(database),
            **(settings or {}),
        }

    def command(self):
        self.write_file("debezium.properties", "".join(f"{name}={value}\n" for name, value in self._settings.items()))
        program = self.write_file("Run.java", _PROGRAM)
        java = [kafka_programs.java(17), "-XX:-UsePerfData", *self._tuning]
        return [*java, "-cp", class_path(), program, *self._arguments]

    def is_ready(self):
        return self._output.exists()

    def _lines(self):
        assert self.running, self.log[-4000:]
        return [json.loads(line) for line in self._output.read_text().split("\n")[:-1]]

    def seconds(self):
        """From the first message to the last that it was to discard."""
        return wait_until(self._lines, lambda: f"Debezium\n{self.log[-4000:]}", timeout=3600, interval=0.2)[0]

    def wait_for(self, topic, count):
        def arrived():
            return len(self.messages("avro", topic)) >= count and len(self._lines()) % 3 == 0

        wait_until(arrived, lambda: f"Debezium to send to {topic}\n{self.log[-4000:]}", timeout=180, interval=0.2)

    def messages(self, format_, topic):
        """The partition that Java's producer would choose, the key, the value and the headers."""

        def octets(text):
            return None if text is None else bytes.fromhex(text)

        return [
            (partition, octets(key), octets(value), {name: octets(text) for name, text in headers.items()})
            for *place, partition, key, value, headers in self._lines()
            if place == [format_, topic]
        ]
