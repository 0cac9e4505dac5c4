"""Each table's topic: what keeps it from being written, how it is made ready, and how it is written."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tailrace.model.batch import Op, as_mask
from tailrace.model.destination import Destination
from tailrace.model.errors import Problem, Stale, TableError
from tailrace.model.schema import TableName
from tailrace.targets.kafka.avro_encoding import avro_schema, first_spelling
from tailrace.targets.kafka.cluster import Cluster, TopicRules
from tailrace.targets.kafka.envelope import NEW_KEY, OLD_KEY, Envelopes, Frame, Messages
from tailrace.targets.kafka.json_encoding import with_schema
from tailrace.targets.kafka.registry import Registry
from tailrace.targets.kafka.settings import CONTROL_PREFIXES, OWNERS_TOPIC, Settings
from tailrace.targets.kafka.transactions import Transactions

log = logging.getLogger(__name__)

_LONGEST_NAME = 249
_BARE = (b"", b"")
_RENAME = "Give the table another name with `as`, or change the target's `topic`."


@dataclass(frozen=True)
class Topic:
    name: str
    rules: TopicRules
    envelopes: Envelopes
    key_frame: Frame
    value_frame: Frame


class Topics:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings = settings
        self._cluster = cluster
        self._options = settings.options
        url = self._options.schema_registry
        self._registry = Registry(url, settings.registry) if url else None
        self.ready: dict[TableName, Topic] = {}
        self.in_first_forms: Collection[str] = ()
        """This is set as the target opens. See `Status.first_form_topics`."""

    def close(self) -> None:
        if self._registry:
            self._registry.close()

    def problems(self, tables: Sequence[Destination], in_first_forms: Collection[str]) -> Iterator[Problem]:
        metadata = self._cluster.metadata()
        existing = metadata.topics
        ours = [self._settings.topic(table.name) for table in tables]
        if fragile := self._cluster.lone_replicas([self._settings.status_topic, OWNERS_TOPIC, *ours], metadata):
            yield fragile
        writers: dict[str, TableName] = {}
        for table in tables:
            topic = self._settings.topic(table.name)
            name = str(table.name)
            try:
                # To Kafka, a dot and an underscore in a topic's name are the same.
                other = writers.setdefault(topic.replace(".", "_"), table.name)
                if other != table.name:
                    raise TableError(f"{other} and {name} would share the topic {topic}.", _RENAME)
                self._vet(table, topic, topic in in_first_forms)
                is_compacted = topic in existing and "compact" in self._require_fit(table, topic).policy
                if is_compacted and self._options.truncates:
                    message = f"Topic {topic} is compacted, so a truncate or a reload of {name} will stop the task."
                    yield Problem(message, "`truncates: false` leaves truncates out.", table=name, warning=True)
            except TableError as error:
                yield Problem(error.message, error.fix, table=name)

    def _vet(self, table: Destination, topic: str, first_forms: bool) -> Envelopes:
        if len(topic) > _LONGEST_NAME or not topic.strip(".") or topic.startswith((*CONTROL_PREFIXES, "__")):
            raise TableError(f"{topic} cannot be a topic's name: it is reserved, or over 249 characters.", _RENAME)
        envelopes = Envelopes(table, topic, self._options, first_forms)
        if self._registry:
            for subject, schema in _subjects(self._registry, topic, envelopes).items():
                self._registry.require_compatible(subject, schema)
        return envelopes

    def _require_fit(self, table: Destination, topic: str) -> TopicRules:
        rules = self._cluster.rules(topic)
        if "compact" in rules.policy and not table.key:
            fix = "Give the table a `key`, or set the topic's cleanup.policy to delete."
            raise TableError(f"Topic {topic} is compacted, and {table.name} has no key.", fix)
        return rules

    def prepare(self, table: Destination) -> bool:
        """Registers its schemas, both or neither, and returns whether its topic had to be created."""
        topic = self._settings.topic(table.name)
        envelopes = self._vet(table, topic, topic in self.in_first_forms)
        frames = [_BARE, _BARE]
        if self._registry:
            schemas = _subjects(self._registry, topic, envelopes)
            ids = {subject: self._registry.register(subject, schema) for subject, schema in schemas.items()}
            # Confluent's format puts a zero byte and the schema's id before each key and value.
            frames = [(b"\0" + ids.get(f"{topic}-{part}", 0).to_bytes(4), b"") for part in ("key", "value")]
        elif self._options.json_schemas:
            frames = [with_schema(envelopes.key_schema), with_schema(envelopes.value_schema)]
        created = self._cluster.ensure(topic, self._options.partitions, {})
        self.ready[table.name] = Topic(topic, self._require_fit(table, topic), envelopes, *frames)
        return created

    def of(self, table: Destination, loading: bool, continues_load: bool) -> Topic:
        topic = self.ready.get(table.name)
        if topic and topic.envelopes.table == table:
            return topic
        is_new = self.prepare(table)
        if is_new and continues_load:
            raise Stale("its topic is new, and lacks the earlier instalments of its load")
        if is_new and not loading:
            fix = "`tailrace reload TASK TABLE` sends the table's rows again."
            log.warning("Topic %s did not exist, so it lacks earlier changes. %s", self.ready[table.name].name, fix)
        return self.ready[table.name]

    def send(self, topic: Topic, messages: Messages, transactions: Transactions) -> None:
        """With the tombstones. Without a key, one partition keeps a table's changes in order."""
        keyed = bool(topic.envelopes.table.key)
        buried = (messages.ops == Op.DELETE) & keyed & self._options.tombstones
        # A delete is repeated, and its second copy loses its value to become the tombstone.
        each = np.repeat(np.arange(len(buried)), 1 + buried)
        values = messages.values
        if buried.any():
            values = values.take(pa.array(each, mask=np.diff(each, prepend=-1) == 0))
        keys = messages.keys.take(each).to_pylist()
        values = values.to_pylist()
        ops = messages.ops[each]
        partition = -1 if keyed else 0
        start = 0
        for at in np.flatnonzero((ops == Op.TRUNCATE) | as_mask(messages.other_keys.is_valid())[each]).tolist():
            transactions.send(topic.name, keys[start:at], values[start:at], partition)
            start = at + 1
            if ops[at] == Op.TRUNCATE:
                # Partitions are not ordered among themselves, so each must say where its own rows end.
                for number in self._cluster.partitions(topic.name) if keyed else [0]:
                    transactions.send(topic.name, [None], [values[at]], number)
            else:
                headers = {NEW_KEY if ops[at] == Op.DELETE else OLD_KEY: messages.other_keys[each[at]].as_py()}
                transactions.send(topic.name, [keys[at]], [values[at]], partition, headers)
        transactions.send(topic.name, keys[start:], values[start:], partition)


def _subjects(registry: Registry, topic: str, envelopes: Envelopes) -> dict[str, str]:
    key = {}
    if envelopes.table.key:
        subject = f"{topic}-key"
        key[subject] = _key_spelling(registry, subject, avro_schema(envelopes.key_schema))
    return key | {f"{topic}-value": avro_schema(envelopes.value_schema)}


def _key_spelling(registry: Registry, subject: str, schema: str) -> str:
    """A registry that compares text gives another spelling another id, which would move keys to other partitions."""
    first = first_spelling(schema)
    if first != schema and registry.has(subject, first):
        return first
    return schema
