"""Compares Tailrace's messages with those that the real Debezium made of the same changes."""

import json
import math

from tests.servers.kafka_debezium import PARTITIONS


def task_in_every_format(kafka, source, registry):
    """Avro's schemas and subjects are named after their topics, so that format gets Debezium's topics."""
    targets = {
        "json": {"topic": "json.{schema}.{table}"},
        "json_schemas": {"topic": "json_schemas.{schema}.{table}", "json_schemas": True},
        "avro": {"format": "avro", "schema_registry": registry.url},
    }
    targets = {name: {"url": kafka.url, "partitions": PARTITIONS, **keys} for name, keys in targets.items()}
    return {"name": "shop", "source": source.url, "targets": targets}


def messages_of_both(kafka, debezium, schema, format_, table):
    ours = kafka.read(f"{'shop' if format_ == 'avro' else format_}.{schema}.{table}")
    ours = [(m.partition(), m.key(), m.value(), dict(m.headers() or ())) for m in ours]
    return ours, debezium.messages(format_, f"shop.{schema}.{table}")


def comparable(value):
    """NaN equals itself, and 1 does not equal 1.0 or true."""
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items()}
    if isinstance(value, list):
        return [comparable(each) for each in value]
    return "nan" if isinstance(value, float) and math.isnan(value) else (type(value).__name__, value)


def essence(envelope):
    """Without the times, the version, and the places in the log."""
    if envelope is None:
        return None
    source = {name: envelope["source"][name] for name in ("connector", "name", "db", "table")}
    if source["connector"] == "postgresql":
        source["schema"] = envelope["source"]["schema"]
    source["snapshot"] = envelope["source"]["snapshot"] != "false"
    kept = {name: value for name, value in envelope.items() if not name.startswith("ts_")}
    return comparable(kept | {"source": source, "fields": list(envelope)})


def differences(ours, theirs, path=""):
    if isinstance(ours, dict) and isinstance(theirs, dict) and list(ours) == list(theirs):
        return [found for name in ours for found in differences(ours[name], theirs[name], f"{path}.{name}")]
    return [] if ours == theirs else [f"{path}: ours {ours}, theirs {theirs}"]


def other_keys(headers):
    """Without the two decimals, k2 and k3, which Connect's converter for headers spells its own way."""
    keys = {name: json.loads(value) for name, value in headers.items() if ".context." not in name}
    return {name: key | {"k2": None, "k3": None} for name, key in keys.items()}


def assert_same(ours, theirs, decode):
    """Debezium's, in order within each partition, are exactly ours."""
    # Without a key, Debezium follows a delete with a message that has neither key nor value.
    theirs = [(partition or 0, key, value, headers) for partition, key, value, headers in theirs if key or value]
    theirs.sort(key=lambda message: message[0])
    assert len(ours) > 3
    our_keys = [message[:2] for message in ours]
    their_keys = [message[:2] for message in theirs]
    assert our_keys == their_keys, f"Partitions and keys:\nours {our_keys}\ntheirs {their_keys}"
    found = []
    for (_, _, our_value, our_headers), (_, _, their_value, their_headers) in zip(ours, theirs, strict=True):
        found += differences(essence(our_value and decode(our_value)), essence(their_value and decode(their_value)))
        found += differences(other_keys(our_headers), other_keys(their_headers), "headers")
    assert not found, "\n".join(dict.fromkeys(found))


def assert_same_keys_with_schemas(ours, theirs):
    assert {key.replace(b"json_schemas.", b"shop.") for _, key, *_ in ours} == {key for _, key, *_ in theirs}


def assert_same_column_schemas(ours, theirs):
    ours, theirs = (json.loads(each[0][2])["schema"]["fields"][1]["fields"] for each in (ours, theirs))
    found = [each for pair in zip(ours, theirs, strict=True) for each in differences(*pair, pair[0]["field"])]
    assert not found, "\n".join(found)
