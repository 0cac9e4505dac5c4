"""The crash drill with a Kafka consumer as its auditor."""

import json
import threading
from collections import Counter
from contextlib import closing

from confluent_kafka import Consumer, TopicPartition

from tests.harness.bank import TABLES, Bank
from tests.harness.crash import SEED, CrashDrill
from tests.harness.waiting import wait_until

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
        self._by_key = {}
        self._last_seq = {}
        self._steps_by_walker = Counter()
        self._lock = threading.Lock()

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
            steps = self._steps_by_walker[after[0]]
            assert after[1] == steps + 1, f"Step {after[1]} follows step {steps}"
        if source["table"] == "trail":
            self._steps_by_walker[after[0]] += 1
        rows.subtract([before] if before else [])
        rows.update([after] if after else [])


class KafkaDrill(CrashDrill):
    def __init__(self, server, source, make_task, name, **target):
        task = make_task(source, {"url": server.url, **target}, name=name)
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
