"""Reads topics as a Kafka Connect sink is given them: by Java's consumer, a converter, and Debezium's unwrap."""

import json
import subprocess
from decimal import Decimal

from tests.servers import kafka_debezium

_PROGRAM = """
import io.confluent.connect.avro.AvroConverter;
import io.debezium.transforms.ExtractNewRecordState;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.storage.Converter;

public class Run {
    public static void main(String[] arguments) {
        Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0], "isolation.level", "read_committed");
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var unwrap = new ExtractNewRecordState<SinkRecord>();
        unwrap.configure(Map.of("add.fields", "op,table,source.ts_ms,source.snapshot"));
        var shown = new JsonConverter();
        shown.configure(Map.of("schemas.enable", "false", "decimal.format", "NUMERIC"), false);
        for (var topic : Arrays.copyOfRange(arguments, 2, arguments.length)) {
            var keys = converter(topic, arguments[1], true);
            var values = converter(topic, arguments[1], false);
            for (var message : messages(consumer, topic)) {
                var key = keys.toConnectData(topic, message.key());
                var value = values.toConnectData(topic, message.value());
                var record = unwrap.apply(new SinkRecord(
                    topic, message.partition(), key.schema(), key.value(), value.schema(), value.value(), 0));
                if (record != null) {
                    System.out.println("[\\"" + topic + "\\","
                        + text(shown.fromConnectData(topic, record.keySchema(), record.key())) + ","
                        + text(shown.fromConnectData(topic, record.valueSchema(), record.value())) + "]");
                }
            }
        }
    }

    static Converter converter(String topic, String registry, boolean isKey) {
        Converter converter = topic.startsWith("avro.") ? new AvroConverter() : new JsonConverter();
        converter.configure(Map.of("schema.registry.url", registry), isKey);
        return converter;
    }

    static List<ConsumerRecord<byte[], byte[]>> messages(Consumer<byte[], byte[]> consumer, String topic) {
        var partitions = consumer.partitionsFor(topic).stream()
            .map(p -> new TopicPartition(topic, p.partition())).toList();
        consumer.assign(partitions);
        consumer.seekToBeginning(partitions);
        var ends = consumer.endOffsets(partitions);
        var messages = new ArrayList<ConsumerRecord<byte[], byte[]>>();
        while (partitions.stream().anyMatch(partition -> consumer.position(partition) < ends.get(partition))) {
            consumer.poll(Duration.ofMillis(100)).forEach(messages::add);
        }
        return messages;
    }

    static String text(byte[] json) {
        return json == null ? "null" : new String(json);
    }
}
"""


def unwrapped(folder, kafka, registry, topics):
    """The keys and values of each topic. Those whose names start with `avro.` are Avro, the rest JSON with schemas."""
    (folder / "Run.java").write_text(_PROGRAM)
    java = ["java", "-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
    options = ["-Dfile.encoding=UTF-8", "-cp", kafka_debezium.class_path()]
    command = [*java, *options, "Run.java", kafka.brokers, registry.url, *topics]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    records = {topic: [] for topic in topics}
    for line in done.stdout.split("\n")[:-1]:
        topic, key, value = json.loads(line, parse_float=Decimal)
        records[topic].append((key, value))
    return records
