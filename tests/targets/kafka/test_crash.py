"""Whatever is killed, a read_committed consumer sees each change once, and those of one key in order."""

import json
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition

from tests.harness.bank import TABLES, Bank
from tests.harness.crash import SEED, CrashDrill
from tests.harness.waiting import wait_until
from tests.servers.kafka import KafkaServer

PARTITIONS = 3


class Follower:
    """Rebuilds the bank's tables from its topics, and insists that every message follows from those before it."""

    def __init__(self, server, name):
        topics = [f"{name}.public.{table}" for table in TABLES]
        for topic in topics:
            server.create_topic(topic, PARTITIONS)
        settings = {"group.id": name, "isolation.level": "read_committed", "enable.auto.commit": False}
        quick = {"fetch.wait.max.ms": 100, "reconnect.backoff.max.ms": 500, "log_level": 0}
        self.consumer = Consumer({"bootstrap.servers": server.brokers, **settings, **quick})
        self.consumer.assign([TopicPartition(topic, n, 0) for topic in topics for n in range(PARTITIONS)])
        self.tables = {table: Counter() for table in TABLES}
        self._by_key, self._last_seq, self._lock = {}, {}, threading.Lock()

    @property
    def steps(self):
        return self.tables["trail"].total()

    def audit(self):
        with self._lock:
            while messages := self.consumer.consume(1000, 0.01):
                for message in messages:
                    if not message.error() and message.value():
                        self._apply(message, json.loads(message.value()))

    def _apply(self, message, value):
        source, place = value["source"], (message.topic(), message.partition())
        assert source["seq"] > self._last_seq.get(place, 0), f"Out of order: {value}"
        self._last_seq[place] = source["seq"]
        rows, key = self.tables[source["table"]], message.key() and (message.topic(), message.key())
        before, after = (value[image] and tuple(value[image].values()) for image in ("before", "after"))
        if key:
            before, self._by_key[key] = self._by_key.get(key), after
        assert (value["op"] in "rc" and not before) or (value["op"] in "ud" and rows[before]), f"Unexpected: {value}"
        if source["table"] == "trail" and value["op"] == "c":
            steps = sum(count for row, count in rows.items() if row[0] == after[0])
            assert after[1] == steps + 1, f"Step {after[1]} follows step {steps}"
        rows.subtract([before] if before else [])
        rows.update([after] if after else [])


class KafkaDrill(CrashDrill):
    def __init__(self, server, source, make_task, name):
        task = make_task(source, {"url": server.url}, name=name)
        super().__init__(task, Bank(source, SEED), None)
        self.auditor = Follower(server, name)

    def __exit__(self, failure, *_):
        with closing(self.auditor.consumer):
            self._background.close()
            if failure is None:
                self.task.catch_up()
                tables = {table: Counter(self.bank.source.sql(f"SELECT * FROM {table}")) for table in TABLES}
                wait_until(lambda: self.auditor.audit() or self.auditor.tables == tables, "the topics to match")
                assert self.auditor.steps > 0


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_killed_around_commits_and_local_state_deleted(kafka, source, make_task, name):
    with KafkaDrill(kafka, source, make_task, name) as drill:
        drill.kill_at("cycle.written")
        drill.kill_at("cycle.committed")
        drill.delete_local_state()
        drill.kill_at("cycle.written", 3)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_killed_at_every_failpoint(kafka, source, make_task, name):
    with KafkaDrill(kafka, source, make_task, name) as drill:
        drill.kill_at_every_failpoint()


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_the_broker_crashes(source, make_task, name):
    # A broker cannot come back until its last session with the controller has ended.
    with (
        KafkaServer(settings={"broker.session.timeout.ms": 10_000}) as server,
        KafkaDrill(server, source, make_task, name) as drill,
    ):
        running = drill.start_streaming()
        server.crash()
        time.sleep(15)
        server.start()
        drill.expect_progress(running)
        running.stop()


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_transaction_that_outlasts_the_brokers_limit_arrives_once_across_a_kill(kafka, source, make_task, name):
    source.sql("CREATE TABLE items (id int PRIMARY KEY)")
    task = make_task(source, {"url": kafka.url, "options": {"transaction.timeout.ms": 2000}}, name=name)
    task.catch_up()
    source.sql("INSERT INTO items SELECT generate_series(1, 400000)")
    task.run("run", env={"TAILRACE_FAILPOINT": "cycle.written"}, timeout=600)
    assert 0 < len(kafka.read(f"{name}.public.items", patience=1)) < 400_000
    task.catch_up(timeout=600)
    assert [message.key() for message in kafka.read(f"{name}.public.items")] == [
        b'{"id":%d}' % id_ for id_ in range(1, 400_001)
    ]
