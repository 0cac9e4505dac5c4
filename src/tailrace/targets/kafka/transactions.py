"""The one producer that may write for a task. Creating another fences it."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from tailrace.model.errors import Fenced, TailraceError, Transient
from tailrace.targets.kafka.cluster import PATIENCE, Cluster
from tailrace.targets.kafka.errors import FENCING, translate
from tailrace.targets.kafka.settings import Settings, create_client

_ANY_PARTITION = -1
_ABORT_SECONDS = 3
_THROTTLE_SECONDS = 30


class Transactions:
    """After any error from Kafka the transaction is in doubt, and only a new instance can settle it."""

    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings = settings
        self._cluster = cluster
        self.usurped: Callable[[], bool] = lambda: False
        """Whether another has opened the target since we did."""
        # The callbacks do not refer to `self`, so that the producer's threads end as soon as it is let go.
        self._throttles = throttles = deque[tuple[float, float]](maxlen=1)
        self._failures = failures = deque[KafkaError](maxlen=1)
        callbacks = {
            "throttle_cb": lambda event: throttles.append((time.monotonic(), event.throttle_time)),
            "on_delivery": lambda error, _: None if failures else failures.append(error),
            "delivery.report.only.error": True,
        }
        self._producer_settings = settings.producer()
        self._producer: Producer | None = create_client(Producer, self._producer_settings | callbacks)
        self._fenced = False
        self._known: set[str] = set()
        self._written: set[str] = set()
        """The topics of the open transaction."""
        self._began_at: float | None = None

    @property
    def age(self) -> float:
        """Of the open transaction, as a share of the time after which the broker aborts it."""
        if self._began_at is None:
            return 0
        return (time.monotonic() - self._began_at) * 1000 / self._settings.transaction_ms

    @property
    def throttled(self) -> float:
        """The seconds by which a quota has lately delayed a request."""
        return sum(delay for at, delay in list(self._throttles) if time.monotonic() - at < _THROTTLE_SECONDS)

    def start(self) -> None:
        """Ends whatever the previous producer left open."""
        doing = "start Kafka's transactions"
        with self._using(doing) as producer:
            self._meet(producer, self._settings.status_topic)
            self._resuming(producer.init_transactions, doing)

    def send(
        self,
        topic: str,
        keys: Sequence[bytes | str | None],
        values: Sequence[bytes | str | None],
        partition: int = _ANY_PARTITION,
        headers: dict[str, Any] | None = None,
    ) -> None:
        doing = f"write to topic {topic}"
        with self._using(doing) as producer:
            if self._began_at is None:
                producer.begin_transaction()
                self._began_at = time.monotonic()
                self._written.clear()
            self._written.add(topic)
            self._meet(producer, topic)
            produce: Callable[..., None] = producer.produce
            more = {"headers": headers} if headers else {}
            for key, value in zip(keys, values, strict=True):
                try:
                    produce(topic, value, key, partition, **more)
                except BufferError:
                    for _ in self._cluster.patiently(doing, 2 * PATIENCE):
                        producer.poll(0.05)
                        with suppress(BufferError):
                            produce(topic, value, key, partition, **more)
                            break
            producer.poll(0)

    def commit(self) -> None:
        doing = "commit to Kafka"
        with self._using(doing) as producer:
            # Messages that wait for too long fail by themselves.
            for _ in self._cluster.patiently(doing, self._settings.transaction_ms / 1000 + PATIENCE):
                if not producer.flush(0.2):
                    break
            self._resuming(producer.commit_transaction, doing)
            self._began_at = None

    def abort(self) -> None:
        producer = self._producer
        began_at = self._began_at
        self._began_at = None
        if producer is not None and began_at is not None:
            try:
                # Dropping queued messages would leave a gap in their numbering, which old brokers cannot get over.
                with suppress(TailraceError):
                    for _ in self._cluster.patiently("abort"):
                        if not producer.flush(0.2):
                            break
                producer.abort_transaction(_ABORT_SECONDS)
            except KafkaException:
                self.close()

    def close(self) -> None:
        producer = self._producer
        self._producer = None
        if producer is not None:
            with suppress(KafkaException):
                producer.purge(blocking=False)

    def _meet(self, producer: Producer, topic: str) -> None:
        """Left to itself, the producer takes up to a second to ask about a topic."""
        if topic not in self._known:
            self._known.add(topic)
            with suppress(KafkaException):
                producer.list_topics(topic, timeout=1)

    def _resuming(self, call: Callable[[float], None], doing: str) -> None:
        for _ in self._cluster.patiently(doing):
            try:
                return call(1)
            except KafkaException as error:
                if not error.args[0].retriable():
                    raise

    @contextmanager
    def _using(self, doing: str) -> Iterator[Producer]:
        if (producer := self._producer) is None:
            raise Fenced() if self._fenced else Transient(f"Cannot {doing}: the connection has failed.")
        try:
            yield producer
        except KafkaException as error:
            with suppress(KafkaException):
                producer.poll(0)
            # Once a message has failed, later calls say only that the transaction has.
            cause = self._failures[0] if self._failures and error.args[0].name() == "_STATE" else error.args[0]
            self.close()
            self._fenced = cause.name() in FENCING and self.usurped()
            if self._fenced:
                raise Fenced from error
            if self._settings.producer() != self._producer_settings:
                raise Transient(f"Cannot {doing} with the credentials from before their rotation.") from error
            raise translate(cause, doing, self._lacking(cause)) from error
        except Transient:
            self.close()
            raise

    def _lacking(self, refusal: KafkaError) -> str:
        """The permission that a refused producer needs. A transaction is refused whole, whichever topic is at fault."""
        if refusal.name() == "TOPIC_AUTHORIZATION_FAILED":
            return f"Write on topic {' and '.join(self._cluster.unwritable(self._written))}"
        if refusal.name() == "CLUSTER_AUTHORIZATION_FAILED":
            return "IdempotentWrite on the cluster"
        return f"Write on transactional id {self._settings.identity}"
