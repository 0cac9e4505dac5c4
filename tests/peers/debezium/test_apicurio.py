"""Avro through a real registry, while a table's columns change."""

import json

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

import tailrace

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]


@pytest.fixture
def task(kafka, apicurio, source, request):
    source.script("CREATE TABLE items (id int PRIMARY KEY, n int, gone int); INSERT INTO items VALUES (1, 1, 1)")
    target = {"url": kafka.url, "format": "avro", "schema_registry": apicurio.url, "topic": "{task}.{table}"}
    return {"name": request.node.name[-20:].strip("_"), "source": source.url, "target": target}


def rows_in(kafka, apicurio, topic):
    read = AvroDeserializer(SchemaRegistryClient({"url": apicurio.url}))
    context = SerializationContext(topic, MessageField.VALUE)
    return [read(message.value(), context)["after"] for message in kafka.read(topic)]


def test_a_compatible_change_is_registered_and_an_incompatible_one_sends_nothing(kafka, apicurio, source, task):
    topic = f"{task['name']}.items"
    tailrace.run(task, until_caught_up=True)
    source.sql("ALTER TABLE items DROP gone, ADD plan text, ALTER n TYPE bigint; INSERT INTO items VALUES (2, 2, 'a')")
    tailrace.run(task, until_caught_up=True)
    rows = rows_in(kafka, apicurio, topic)
    assert rows[0] == {"id": 1, "n": 1, "gone": 1}
    assert {"id": 2, "n": 2, "plan": "a"} in rows
    source.sql("ALTER TABLE items ALTER n TYPE text; INSERT INTO items VALUES (3, 'three')")
    status = json.dumps(tailrace.run(task, until_caught_up=True))
    assert "version 2: column n was long and is now string" in status
    assert rows_in(kafka, apicurio, topic) == rows
    assert apicurio.versions(f"{topic}-value") == [1, 2]


def test_check_foresees_the_refusal_of_a_transitive_mode(kafka, apicurio, source, task):
    """A new task meets the subject of an earlier one."""
    subject = f"{task['name']}.items-value"
    tailrace.run(task, until_caught_up=True)
    source.sql("ALTER TABLE items DROP gone; INSERT INTO items VALUES (2, 2)")
    tailrace.run(task, until_caught_up=True)
    tailrace.drop(task)
    source.sql("ALTER TABLE items ADD gone text")
    refusal = "version 1: column gone was int and is now string"
    assert refusal not in json.dumps(tailrace.check(task))
    apicurio.set_mode("BACKWARD_TRANSITIVE", subject)
    assert refusal in json.dumps(tailrace.check(task))
    assert apicurio.versions(subject) == [1, 2]
