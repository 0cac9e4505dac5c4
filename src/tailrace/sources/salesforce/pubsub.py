"""A subscription to the Pub/Sub API, which yields the header of each change event."""

import io
import json
import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import fastavro
import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tailrace.model.errors import TailraceError, Transient
from tailrace.sources.salesforce.client import Client

TOPIC = "/data/ChangeEvents"
SERVICE = "eventbus.v1.PubSub"
CUSTOM = 2

_CREDIT = 100
# The fields that we use, by their numbers in Salesforce's pubsub_api.proto. Its one enum is sent as an int32.
_MESSAGES = {
    "ProducerEvent": {"schema_id": (2, "string"), "payload": (3, "bytes")},
    "ConsumerEvent": {"event": (1, "ProducerEvent"), "replay_id": (2, "bytes")},
    "FetchRequest": {
        "topic_name": (1, "string"),
        "replay_preset": (2, "int32"),
        "replay_id": (3, "bytes"),
        "num_requested": (4, "int32"),
    },
    "FetchResponse": {"events": (1, "ConsumerEvent"), "latest_replay_id": (2, "bytes")},
    "SchemaRequest": {"schema_id": (1, "string")},
    "SchemaInfo": {"schema_json": (1, "string")},
}


def _classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="pubsub", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            typed = {"type_name": f".{kind}"} if kind in _MESSAGES else {"type": getattr(kinds, f"TYPE_{kind.upper()}")}
            label = kinds.LABEL_REPEATED if field == "events" else kinds.LABEL_OPTIONAL
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


MESSAGES = _classes()


class Expired(Exception):
    """Salesforce no longer has the events after our replay id."""


class Subscription:
    """Events are asked for only as they are taken, so at most a hundred wait here."""

    def __init__(self, client: Client, address: str, replay_id: bytes) -> None:
        self._client = client
        self._login = client.login()
        self.replay_id = replay_id
        self._metadata = (
            ("accesstoken", self._login.token),
            ("instanceurl", self._login.instance),
            ("tenantid", self._login.org),
        )
        trust = grpc.ssl_channel_credentials(client.ca_file.read_bytes() if client.ca_file else None)
        self._channel = grpc.secure_channel(address, trust)
        self._schemas: dict[str, Any] = {}
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        start = {"replay_preset": CUSTOM, "replay_id": replay_id} if replay_id else {}
        self._requests.put(MESSAGES["FetchRequest"](topic_name=TOPIC, num_requested=_CREDIT, **start))
        subscribe = self._method(self._channel.stream_stream, "Subscribe", "FetchRequest", "FetchResponse")
        self._threads: queue.SimpleQueue[threading.Thread] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._closed = False
        self._maker = threading.current_thread()
        self._call = subscribe(self._send(), metadata=self._metadata)
        self._call.add_done_callback(self._note_thread)
        self._receiver = threading.Thread(target=self._receive, name="salesforce events", daemon=True)
        self._receiver.start()

    def _note_thread(self, _call: object = None) -> None:
        """gRPC starts a thread to send and one to end the call, and shows them only by calling us from them."""
        self._threads.put(threading.current_thread())

    def _send(self) -> Iterator[Any]:
        self._note_thread()
        yield from iter(self._requests.get, None)

    def _method(self, kind: Any, name: str, request: str, response: str) -> Any:
        return kind(f"/{SERVICE}/{name}", MESSAGES[request].SerializeToString, MESSAGES[response].FromString)

    def _receive(self) -> None:
        try:
            for response in self._call:
                self._responses.put(response)
            self._responses.put(Transient("Salesforce ended the subscription to change events."))
        except grpc.RpcError as error:
            self._responses.put(error)

    def waiting(self) -> bool:
        return not self._responses.empty()

    def headers(self) -> Iterator[dict[str, Any]]:
        """Of the events that have arrived."""
        for _ in range(self._responses.qsize()):
            response = self._responses.get()
            try:
                if isinstance(response, Exception):
                    raise response
                yield from (self._header(each.event) for each in response.events)
            except grpc.RpcError as error:
                raise self._translate(error) from None
            latest = response.events[-1].replay_id if response.events else response.latest_replay_id
            self.replay_id = latest or self.replay_id
            if response.events:
                self._requests.put(MESSAGES["FetchRequest"](num_requested=len(response.events)))

    def _header(self, event: Any) -> dict[str, Any]:
        try:
            if event.schema_id not in self._schemas:
                get = self._method(self._channel.unary_unary, "GetSchema", "SchemaRequest", "SchemaInfo")
                found = get(MESSAGES["SchemaRequest"](schema_id=event.schema_id), metadata=self._metadata, timeout=60)
                self._schemas[event.schema_id] = fastavro.parse_schema(json.loads(found.schema_json))
            record: Any = fastavro.schemaless_reader(io.BytesIO(event.payload), self._schemas[event.schema_id])
            return dict(record["ChangeEventHeader"])
        except (ValueError, LookupError, EOFError, TypeError) as error:
            fix = "Set `events: false`; polling alone finds the same changes, later."
            raise TailraceError(f"A change event does not fit its schema {event.schema_id}.", fix) from error

    def _translate(self, error: Any) -> Exception:
        code = dict(error.trailing_metadata() or ()).get("error-code", "")
        message = f"Salesforce's Pub/Sub API reports {error.code().name}: {error.details()}"
        if "replayid" in code and self.replay_id:
            return Expired()
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            with suppress(Transient):
                self._client.login(expired=self._login)
        if error.code().name in ("PERMISSION_DENIED", "NOT_FOUND", "INVALID_ARGUMENT", "UNIMPLEMENTED"):
            return TailraceError(
                message, "Select the objects under Change Data Capture in Setup, or set `events: false`."
            )
        return Transient(message)

    def close(self) -> None:
        with self._closing:
            if not self._closed:
                self._closed = True
                self._requests.put(None)
                self._channel.close()
                for thread in {self._receiver, self._threads.get(), self._threads.get()} - {self._maker}:
                    thread.join()
