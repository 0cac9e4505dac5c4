"""From the task file to librdkafka's settings, and to the names of topics."""

import hashlib
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

from confluent_kafka import KafkaException

from tailrace.model.connector import Endpoint
from tailrace.model.errors import Transient, UsageError, how_to_install
from tailrace.model.schema import TableName
from tailrace.model.secrets import conceal, current
from tailrace.targets.kafka import KafkaOptions

Client = TypeVar("Client")

OWNERS_TOPIC = "tailrace_owners"
CONTROL_PREFIXES = ("tailrace_status.", "tailrace_exceptions.", OWNERS_TOPIC)

_REGISTRY = "schema.registry."
_BROKER = r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::\d{1,5})?"
_SECRET = re.compile(r"password|secret|token$|passphrase|key\.pem|user\.info|(jaas|oauthbearer)\.config")
_TRANSACTION_MS = 600_000
_DELIVERY_MS = 30_000
# The client would print its errors itself, unredacted. They reach us as exceptions too.
_CLIENT_LOG = logging.Logger("librdkafka", logging.CRITICAL + 1)


class Settings:
    def __init__(self, endpoint: Endpoint) -> None:
        self.options: KafkaOptions = endpoint.options
        self.task = endpoint.task
        self.target = endpoint.name
        self.brokers = endpoint.url.partition("://")[2].removesuffix("/")
        if not re.fullmatch(f"{_BROKER}(,{_BROKER})*", self.brokers):
            fix = "Write kafka://HOST:PORT,HOST:PORT. The topic goes in `topic`, and credentials in `options`."
            raise UsageError(f"{endpoint.url} is not a list of brokers.", fix)
        given = {}
        for name, value in self.options.options.items():
            if _SECRET.search(name):
                conceal(value)
            given[name] = str(endpoint.folder / value) if name.endswith(".location") and value != "probe" else value
        self.registry = {name.removeprefix(_REGISTRY): v for name, v in given.items() if name.startswith(_REGISTRY)}
        self._given = {name: value for name, value in given.items() if not name.startswith(_REGISTRY)}
        self._login = _iam_login(self.options.iam_region) if self.options.iam_region else {}
        writer = f"{_distinct(self.task)}.{_distinct(self.target)}"
        self.status_topic = f"tailrace_status.{writer}"
        self.exceptions_topic = f"tailrace_exceptions.{writer}"
        self.identity = f"tailrace_{writer}"
        self.transaction_ms = self._number("transaction.timeout.ms", _TRANSACTION_MS)
        self.largest_message = self._number("message.max.bytes", 64 << 20)

    def _number(self, name: str, default: int) -> int:
        if not re.fullmatch("[0-9]{1,10}", text := self._given.get(name, str(default))):
            raise UsageError(f"Kafka's option {name} must be a whole number, not {text}.")
        return int(text)

    def topic(self, table: TableName) -> str:
        name = self.options.topic.format(task=self.task, schema=table.schema, table=table.name)
        return re.sub(r"[^A-Za-z0-9._-]", "_", name)

    def producer(self) -> dict[str, Any]:
        defaults = {
            "partitioner": "murmur2_random",  # Java's, and so Debezium's.
            "compression.type": "lz4",
            "message.max.bytes": self.largest_message,
            "queue.buffering.max.kbytes": 2 * self.largest_message // 1024,
            "batch.size": 256 << 10,
            "transaction.timeout.ms": self.transaction_ms,
            "message.timeout.ms": min(_DELIVERY_MS, self.transaction_ms),
        }
        return defaults | self.admin() | {"transactional.id": self.identity}

    def consumer(self) -> dict[str, Any]:
        fixed = {
            "isolation.level": "read_committed",
            "enable.partition.eof": True,
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
        }
        return {"group.id": self.identity, "fetch.wait.max.ms": 10} | self.admin() | fixed

    def admin(self) -> dict[str, Any]:
        defaults = {"client.id": self.identity, "log_level": 0, "logger": _CLIENT_LOG, "socket.keepalive.enable": True}
        fixed = {"bootstrap.servers": self.brokers, "allow.auto.create.topics": False}
        return defaults | current(self._given) | self._login | fixed


def _iam_login(region: str) -> dict[str, Any]:
    try:
        from tailrace.targets.kafka.msk import IamLogin
    except ModuleNotFoundError as error:
        message = f"`iam_region` needs the module {error.name}, which is not installed."
        raise UsageError(message, how_to_install("msk")) from error
    return IamLogin(region).settings()


def create_client(factory: Callable[[dict[str, Any]], Client], settings: dict[str, Any]) -> Client:
    if callable(get_token := settings.get("oauth_cb")):
        # The client would hide why no token can be had.
        get_token(None)
    try:
        return factory(settings)
    except (KafkaException, TypeError, ValueError) as error:
        reason = error.args[0].str() if isinstance(error, KafkaException) else error
        if "OAuth token not set" in str(reason):
            raise Transient("Cannot sign in to Kafka: no token came in time.") from error
        fix = "Correct the target's `options`. Their names are librdkafka's, which are not always Java's."
        raise UsageError(f"Kafka's client refuses its settings: {reason}", fix) from error


def _distinct(name: str) -> str:
    """Legal in a topic's name, and different for different names."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "-", name)
    return name if legal == name else f"{legal}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
