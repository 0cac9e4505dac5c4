"""Draining a backlog into a real Kafka broker as JSON, beside Debezium making JSON and throwing it away."""

from types import SimpleNamespace

from benchmarks.usage import measure_catch_up
from tests.servers.kafka import KafkaServer
from tests.servers.kafka_debezium import Debezium

# As Tailrace's: no schema in each message. Larger batches and a shorter pause than its defaults only help it.
DEBEZIUM = {
    "snapshot.mode": "no_data",
    "publication.name": "debezium",
    "converter.schemas.enable": "false",
    "max.batch.size": 8192,
    "max.queue.size": 32768,
    "poll.interval.ms": 10,
}


def run(bench):
    source = bench.orders()
    kafka = bench.enter_context(KafkaServer(tuned=True))
    task = bench.task(source, SimpleNamespace(url=kafka.url))
    task.catch_up()
    source.sql("CREATE PUBLICATION debezium FOR TABLE orders")
    source.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [f"debezium_{source.name}"])
    source.sql(f"CALL bulk({bench.rows})")
    source.sql("VACUUM ANALYZE")
    source.sql("CHECKPOINT")
    with Debezium(source, discard=bench.rows, settings=DEBEZIUM) as debezium:
        seconds = debezium.seconds()
    bench.record("Debezium, thrown away, start-up excluded", seconds=seconds)
    usage = measure_catch_up(task)
    bench.record("Tailrace into Kafka", **usage, speed_against_Debezium=seconds / usage["seconds"])
    keys = [message.key() for message in kafka.read(f"{task.path.stem}.public.orders")]
    assert keys == [b'{"id":%d}' % id_ for id_ in range(1, bench.rows + 1)]
