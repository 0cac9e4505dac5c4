"""Looks at a cluster's topics, and creates them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AclOperation,
    AdminClient,
    ClusterMetadata,
    ConfigResource,
    ResourceType,
    TopicMetadata,
)
from confluent_kafka.cimpl import NewTopic

from tailrace.model.errors import Problem, Transient, Unreachable
from tailrace.targets.kafka.errors import translate, translating
from tailrace.targets.kafka.settings import Settings, create_client

log = logging.getLogger(__name__)

PATIENCE = 30
"""Seconds without an answer, after which a request has failed."""
_DEFAULT_LIMIT = 1_000_012
_CLUSTERS_DEFAULT = -1
_MOST_REPLICAS_GUESSED = 3
_VITAL_SETTINGS = ("cleanup.policy", "retention.ms")
"""These keep a control topic's messages. Its other settings only tune it."""


@dataclass(frozen=True)
class TopicRules:
    largest_message: int = _DEFAULT_LIMIT
    policy: frozenset[str] = frozenset()
    """Of clean-up."""
    replicas_needed: int = 1


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: AdminClient | None = None
        self._client_settings = settings.admin()
        self._faults: deque[KafkaError] = deque(maxlen=20)
        self._lock = threading.Lock()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._client = None

    def patiently(self, doing: str, seconds: float = PATIENCE) -> Iterator[None]:
        """For a loop of short waits, which `close` or the time running out ends with an error."""
        deadline = time.monotonic() + seconds
        while not self._closed and time.monotonic() < deadline:
            yield
        raise Unreachable(f"Cannot {doing}: Kafka at {self._settings.brokers} did not answer in time.")

    def _admin(self) -> AdminClient:
        with self._lock:
            settings = self._settings.admin()
            if self._client is None or settings != self._client_settings:
                self._faults.clear()
                self._client = create_client(AdminClient, settings | {"error_cb": self._faults.append})
                self._client_settings = settings
            return self._client

    def metadata(self, topic: str | None = None) -> ClusterMetadata:
        admin = self._admin()
        doing = f"reach Kafka at {self._settings.brokers}"
        timeout = 0.25
        for _ in self.patiently(doing):
            timeout = min(2 * timeout, 4)
            try:
                found: ClusterMetadata = admin.list_topics(topic, timeout=timeout)
            except KafkaException:
                admin.poll(0)
                faults = list(self._faults)
                causes = [fault for fault in faults if fault.name() != "_ALL_BROKERS_DOWN"]
                if causes and len(causes) < len(faults):
                    # A new client tries again at once, and reports its errors afresh.
                    self._client = None
                    self._faults.clear()
                    errors = [translate(cause, doing) for cause in causes]
                    raise min(errors, key=lambda error: isinstance(error, Transient)) from None
            else:
                admin.poll(0)
                self._faults.clear()
                break
        return found

    def topic(self, name: str) -> TopicMetadata | None:
        found: TopicMetadata = self.metadata(name).topics[name]
        if found.error is None:
            return found
        if found.error.name() == "UNKNOWN_TOPIC_OR_PART":
            return None
        raise translate(found.error, f"look at topic {name}", f"Describe on topic {name}")

    def partitions(self, topic: str) -> list[int]:
        """Of a topic that exists, although the broker that is asked may not have heard of it yet."""
        for _ in self.patiently(f"find topic {topic}"):
            if found := self.topic(topic):
                break
            time.sleep(0.02)
        assert found is not None
        return list(found.partitions)

    def _answer(self, future: "Future[Any]", doing: str) -> Any:
        for _ in self.patiently(doing):
            if wait([future], 0.2).done:
                break
        return future.result()

    def _configuration(self, kind: ResourceType, name: str, doing: str) -> dict[str, str]:
        admin = self._admin()
        for _ in self.patiently(doing):
            (future,) = admin.describe_configs([ConfigResource(kind, name)]).values()
            try:
                entries = self._answer(future, doing)
                break
            except KafkaException as error:
                # Brokers hear of a new topic one by one.
                if error.args[0].name() != "UNKNOWN_TOPIC_OR_PART":
                    raise
            time.sleep(0.02)
        return {key: entry.value for key, entry in entries.items()}

    def rules(self, topic: str) -> TopicRules:
        doing = f"read the settings of topic {topic}"
        with translating(doing, f"DescribeConfigs on topic {topic}"):
            found = self._configuration(ResourceType.TOPIC, topic, doing)
        return TopicRules(
            min(int(found.get("max.message.bytes", _DEFAULT_LIMIT)), self._settings.largest_message),
            frozenset(found.get("cleanup.policy", "").replace(",", " ").split()),
            int(found.get("min.insync.replicas", 1)),
        )

    def unwritable(self, topics: Collection[str]) -> list[str]:
        """Those that the brokers say we may not write, or all of them if the brokers do not say."""
        refused = []
        with suppress(KafkaException, Transient):
            admin = self._admin()
            answers = admin.describe_topics(TopicCollection(list(topics)), include_authorized_operations=True)
            for topic, future in answers.items():
                allowed = self._answer(future, f"look at topic {topic}").authorized_operations
                if AclOperation.WRITE not in (allowed or ()):
                    refused.append(topic)
        return sorted(refused or topics)

    def ensure(self, topic: str, partitions: int | None, configuration: Mapping[str, str]) -> bool:
        """Returns whether the topic had to be created."""
        if self.topic(topic):
            return False
        doing = f"create topic {topic}"
        with translating(doing, f"Create on topic {topic}"):
            replicas = self._settings.options.replicas or _CLUSTERS_DEFAULT
            self._create(topic, partitions or _CLUSTERS_DEFAULT, replicas, dict(configuration))
        for _ in self.patiently(doing):
            metadata = self.metadata(topic)
            found = metadata.topics[topic]
            if found.error is None and all(partition.leader >= 0 for partition in found.partitions.values()):
                break
            time.sleep(0.02)
        if problem := self.lone_replicas([topic], metadata):
            log.warning("%s %s", problem.message, problem.fix)
        return True

    def _create(self, topic: str, partitions: int, replicas: int, configuration: dict[str, str]) -> None:
        admin = self._admin()
        wanted = NewTopic(topic, partitions, replicas, config=configuration)
        try:
            self._answer(admin.create_topics([wanted], operation_timeout=PATIENCE)[topic], f"create topic {topic}")
        except KafkaException as error:
            reason = error.args[0].name()
            vital = {name: value for name, value in configuration.items() if name in _VITAL_SETTINGS}
            if reason in ("INVALID_CONFIG", "POLICY_VIOLATION") and vital != configuration:
                # Managed clusters take only some settings.
                self._create(topic, partitions, replicas, vital)
            elif reason == "_UNSUPPORTED_FEATURE" and _CLUSTERS_DEFAULT in (partitions, replicas):
                self._create(topic, *self._guess_layout(topic, partitions, replicas), configuration)
            elif reason != "TOPIC_ALREADY_EXISTS":
                raise

    def _guess_layout(self, topic: str, partitions: int, replicas: int) -> tuple[int, int]:
        """Brokers before 2.4 cannot be asked to apply their own defaults."""
        brokers = self.metadata(topic).brokers
        if partitions == _CLUSTERS_DEFAULT:
            partitions = 1
            with suppress(KafkaException):
                found = self._configuration(ResourceType.BROKER, str(min(brokers)), "read a broker's settings")
                partitions = int(found["num.partitions"])
        if replicas == _CLUSTERS_DEFAULT:
            replicas = min(len(brokers), _MOST_REPLICAS_GUESSED)
        log.warning(
            "Brokers before 2.4 do not apply their defaults, so topic %s gets partitions: %d and replicas: %d. "
            "Set the target's `partitions` and `replicas` to choose.",
            topic,
            partitions,
            replicas,
        )
        return partitions, replicas

    def lone_replicas(self, topics: Sequence[str], metadata: ClusterMetadata) -> Problem | None:
        """Kafka's own default is one replica, however many brokers there are."""
        if len(metadata.brokers) == 1 or self._settings.options.replicas == 1:
            return None
        for topic in topics:
            partitions = metadata.topics[topic].partitions.values() if topic in metadata.topics else ()
            if any(len(partition.replicas) == 1 for partition in partitions):
                message = f"Topic {topic} has one replica, so it would be lost with its broker."
                fix = "Add some with kafka-reassign-partitions. For new topics, set the target's `replicas`."
                return Problem(message, fix, warning=True)
        return None
