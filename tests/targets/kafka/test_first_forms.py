"""A topic that the first release began for a MySQL table keeps its forms, and so its keys, partitions and schemas."""

import json
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest

from tailrace.drivers.mysql.types import describe
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import Checkpoint, Phase, TableState, to_json
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination, Mode
from tailrace.model.schema import Column, TableName
from tailrace.model.target import Care
from tailrace.targets.kafka import CONNECTOR
from tailrace.targets.kafka.cluster import TopicRules

COLUMNS = (Column("id", describe("mysql", "bigint unsigned"), False), Column("flag", describe("mysql", "bit(1)")))
OLD = Destination(TableName("db", "old"), COLUMNS, ("id",), mode=Mode.CHANGES)
NEW = replace(OLD, name=TableName("db", "new"))
STATUS_TOPIC = "tailrace_status.shop.default"


class Broker:
    """Stands for both the cluster and the producer. It starts with the status that the first release left."""

    def __init__(self, monkeypatch):
        state = TableState(Phase.STREAMING, destination=OLD, since="01")
        self.topics = {STATUS_TOPIC: {"table/db.old": to_json(state).encode()}}
        reader = Mock(latest=lambda topic, certain=False: dict(self.topics.get(topic, {})))
        cluster = Mock(
            rules=lambda _: TopicRules(),
            ensure=lambda *_: False,
            metadata=lambda: Mock(topics={}),
            lone_replicas=lambda *_: None,
            partitions=lambda _: [0],
        )
        monkeypatch.setattr("tailrace.targets.kafka.target.Cluster", lambda _: cluster)
        monkeypatch.setattr("tailrace.targets.kafka.target.TopicReader", lambda *_: reader)
        monkeypatch.setattr("tailrace.targets.kafka.target.Transactions", lambda *_: Mock(age=0, send=self.send))

    def send(self, topic, keys, values, partition):
        for key, value in zip(keys, values, strict=True):
            self.topics.setdefault(topic, {})[key] = value.encode() if isinstance(value, str) else value


@pytest.fixture
def broker(monkeypatch):
    return Broker(monkeypatch)


def connect(**options):
    return closing(CONNECTOR.create(Endpoint("kafka://127.0.0.1:1", CONNECTOR.options(**options), "shop", "default")))


def send(target, table, op, key):
    cycle = target.begin(1)
    cycle.write(table, Batch.of("t", op, Rows.from_tuples(table.names, [(str(key), "1")]), "02", 0), Care())
    states = {str(table.name): TableState(Phase.STREAMING, destination=table, since="02")}
    cycle.commit(Checkpoint(tables=states), states, None, ())


def test_only_topics_of_the_first_release_keep_its_forms_through_restarts_and_reloads(broker):
    for op in (Op.INSERT, Op.LOAD):
        with connect() as target:
            target.open("owner", again=False)
            send(target, OLD, op, 7)
            send(target, OLD, op, 2**64 - 1)
            send(target, NEW, op, 7)
    with connect(topic="moved.{table}") as target:
        target.open("owner", again=False)
        send(target, OLD, Op.LOAD, 7)

    def flags(topic):
        return {key: repr(json.loads(value)["after"]["flag"]) for key, value in broker.topics[topic].items()}

    assert flags("shop.db.old") == {b'{"id":"Bw=="}': "1", b'{"id":"AP//////////"}': "1"}
    assert flags("shop.db.new") == flags("moved.old") == {b'{"id":7}': "True"}


def test_check_and_the_task_offer_the_registry_the_first_releases_schemas(broker, monkeypatch):
    offered = []
    registry = Mock(require_compatible=lambda _, schema: offered.append(json.loads(schema)), register=lambda *_: 1)
    monkeypatch.setattr("tailrace.targets.kafka.topics.Registry", lambda *_: registry)
    with connect(format="avro", schema_registry="http://127.0.0.1:1") as target:
        assert target.check([OLD]) == []
        target.open("owner", again=False)
        assert target.check([OLD]) == []
        send(target, OLD, Op.INSERT, 7)
    key, value = offered[:2]
    assert offered == [key, value] * 3
    assert key["fields"][0]["type"]["logicalType"] == "decimal"
    source = next(field["type"] for field in value["fields"] if field["name"] == "source")
    assert {"name": "table", "type": "string"} in source["fields"]
