"""A key's bytes hold its schema's id, so an upgrade must not give the schema another."""

import json
from unittest.mock import Mock

import httpx
import pytest

from tailrace.model.destination import Destination, Mode
from tailrace.model.schema import Column, Definition, Kind, Native, TableName, Type
from tailrace.targets.kafka import CONNECTOR
from tailrace.targets.kafka.cluster import TopicRules
from tailrace.targets.kafka.registry_login import Login
from tailrace.targets.kafka.topics import Topics

ENUM = Definition(form="enum", schema="public", name="colour", members=("grün",))
COLOUR = Type(Kind.TEXT, native=Native("postgresql", "public.colour", (ENUM,)))
TABLE = Destination(TableName("public", "paints"), (Column("id", COLOUR, False),), ("id",), mode=Mode.CHANGES)
FIRST_RELEASE = (
    '{"type":"record","name":"Key","namespace":"paints","fields":[{"name":"id","type":{"type":"string",'
    r'"connect.version":1,"connect.parameters":{"allowed":"gr\u00fcn"},"connect.name":"io.debezium.data.Enum"}}],'
    '"connect.name":"paints.Key"}'
)


@pytest.mark.parametrize("is_upgraded", [True, False])
def test_a_registry_that_compares_text_keeps_one_key_schema(monkeypatch, is_upgraded):
    keys = [FIRST_RELEASE] if is_upgraded else []

    def answer(request):
        schema = json.loads(request.content)["schema"]
        if request.url.path == "/subjects/paints-key" and schema not in keys:
            return httpx.Response(404, json={"error_code": 40403})
        if request.url.path == "/subjects/paints-key/versions" and schema not in keys:
            keys.append(schema)
        return httpx.Response(200, json={"id": 1})

    url = "http://127.0.0.1:1"
    monkeypatch.setattr(Login, "client", lambda _: httpx.Client(base_url=url, transport=httpx.MockTransport(answer)))
    options = CONNECTOR.options(format="avro", schema_registry=url)
    topics = Topics(Mock(options=options, registry={}, topic=lambda _: "paints"), Mock(rules=lambda _: TopicRules()))
    topics.prepare(TABLE)
    topics.close()

    assert keys == [FIRST_RELEASE if is_upgraded else FIRST_RELEASE.replace(r"\u00fc", "ü")]
