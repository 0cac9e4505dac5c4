"""Kafka as a target: a topic for each table, and the task's checkpoint in a compacted topic of its own."""

import secrets
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from confluent_kafka import Producer

from tailrace.drivers.timing import round_trip_seconds
from tailrace.formats.quarantine import read_exception
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Quarantined, to_json
from tailrace.model.connector import Endpoint
from tailrace.model.destination import Destination, Evolution, Mode
from tailrace.model.errors import Fenced, Problem, TailraceError, Transient
from tailrace.model.schema import TableName
from tailrace.model.target import Cycle, Occupancy, Target
from tailrace.targets.kafka import status
from tailrace.targets.kafka.cluster import Cluster
from tailrace.targets.kafka.cycle import KafkaCycle, Session
from tailrace.targets.kafka.owners import Owners, taken
from tailrace.targets.kafka.settings import OWNERS_TOPIC, Settings, create_client
from tailrace.targets.kafka.topic_reader import TopicReader
from tailrace.targets.kafka.topics import Topics
from tailrace.targets.kafka.transactions import Transactions
from tailrace.targets.kafka.types import is_from_mysql


class KafkaTarget(Target):
    modes = (Mode.CHANGES,)
    comparable = False
    fills_missing = False
    takes_instalments = True
    beyond_purge = "Kafka's messages, quarantined rows included, until their topics' retention removes them"

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = Settings(endpoint)
        self._cluster = Cluster(self._settings)
        self._reader = TopicReader(self._settings, self._cluster)
        self._topics = Topics(self._settings, self._cluster)
        self._claim = status.Claim(endpoint.task, endpoint.name)
        self._owners = Owners(self._reader, self._claim)
        self._opened: Session | None = None

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise Transient(f"The connection to Kafka at {self._settings.brokers} is closed.")
        return self._opened

    def check(self, tables: Sequence[Destination]) -> list[Problem]:
        # Some settings are only checked together, by a producer. Without brokers it reaches nothing.
        create_client(Producer, self._settings.producer() | {"bootstrap.servers": ""})
        if self._cluster.topic(self._settings.status_topic):
            self._require_lasting_status()
        return [*self._topics.problems(tables, self._first_form_topics(tables)), *self._moved_onto_rivals(tables)]

    def _first_form_topics(self, tables: Sequence[Destination]) -> Collection[str]:
        """The status topic can be long, so it is read only if the answer is unknown and can matter."""
        if self._opened or not any(map(is_from_mysql, tables)):
            return self._topics.in_first_forms
        return self._status().first_form_topics(self._settings.topic)

    def _moved_onto_rivals(self, tables: Sequence[Destination]) -> list[Problem]:
        """`occupancy` is asked only about new tables, but a change to `topic` moves the others too."""
        topics = {table.name: self._settings.topic(table.name) for table in tables}
        rivals = self._owners.rivals(topics.values())
        if not rivals:
            return []
        written = {state.destination.name for state in self.peek().tables.values() if state.destination}
        return [
            replace(taken(topic, rivals[topic]), table=str(name))
            for name, topic in topics.items()
            if name in written and topic in rivals
        ]

    def _require_lasting_status(self) -> None:
        topic = self._settings.status_topic
        if "delete" in self._cluster.rules(topic).policy:
            message = f"Topic {topic} holds the task's position, and Kafka would delete that with age."
            raise TailraceError(message, "Set its cleanup.policy to compact.")

    def occupancy(self, tables: Sequence[Destination]) -> dict[TableName, Occupancy]:
        existing = self._cluster.metadata().topics if tables else {}
        topics = {table.name: topic for table in tables if (topic := self._settings.topic(table.name)) in existing}
        if not topics:
            return {}
        occupied = self._reader.occupied([existing[topic] for topic in topics.values()])
        owners = self._owners.rivals(topics.values())
        return {name: Occupancy(topic in occupied, owners.get(topic)) for name, topic in topics.items()}

    def _status(self, certain: bool = False) -> status.Status:
        return status.Status(self._settings.status_topic, self._reader.latest(self._settings.status_topic, certain))

    def peek(self) -> Checkpoint:
        return self._status().checkpoint()

    def cycles(self, limit: int, through: int | None = None, pending: bool = False) -> list[CycleRecord]:
        records = (record for record in self._status().cycles() if through is None or record.id <= through)
        return [record for record in records if not pending or record.pending_step is not None][:limit]

    def exceptions(self, limit: int) -> list[Quarantined]:
        last = deque((message.value() for message in self._reader.messages(self._settings.exceptions_topic)), limit)
        return [found for value in reversed(last) if value and (found := read_exception(value))]

    def _usurped(self, owner: str) -> bool:
        return self._status().owner not in (owner, "")

    def open(self, owner: str, again: bool) -> Checkpoint:
        settings = self._settings
        cluster = self._cluster
        if self._opened:
            self._opened.transactions.close()
        self._topics.ready.clear()
        # Starting would fence the rightful owner, so ask first.
        if again and self._usurped(owner):
            raise Fenced
        cluster.ensure(settings.status_topic, 1, status.CONFIGURATION)
        self._require_lasting_status()
        transactions = Transactions(settings, cluster)
        try:
            transactions.start()
            found = self._settled_status(transactions)
            if again and found.owner not in (owner, ""):
                raise Fenced
            session = Session(
                settings, cluster, self._topics, self._owners, transactions, found.checkpoint(), found.progress()
            )
            in_first_forms = found.first_form_topics(settings.topic)
            session.store({status.OWNER: owner, status.FIRST_FORMS: to_json(in_first_forms, list[str])})
        except BaseException:
            transactions.close()
            raise
        transactions.usurped = partial(self._usurped, owner)
        self._topics.in_first_forms = frozenset(in_first_forms)
        self._opened = session
        return session.checkpoint

    def _settled_status(self, transactions: Transactions) -> status.Status:
        """A new leader can at first hide a partition's last commits. A read that ends in our own has missed none."""
        topic = self._settings.status_topic
        token = secrets.token_hex(16)
        transactions.send(topic, [status.OPENING], [token], partition=0)
        transactions.commit()
        found = self._status(certain=True)
        if found.opening != token:
            raise Transient(f"Topic {topic} changed leader or writer while the task's position was being read.")
        return found

    def evolve(self, evolution: Evolution) -> None:
        topic = self._settings.topic(evolution.new.name)
        self._session.require_no_rival(topic)
        self._session.claim([topic])
        self._session.transactions.commit()  # This also proves that we have not been fenced.
        self._topics.prepare(evolution.new)

    def begin(self, cycle_id: int) -> Cycle:
        return KafkaCycle(self._session, cycle_id)

    def forget(self) -> None:
        if not self._opened:
            if self.peek() == Checkpoint():
                return
            self.open("forgotten", again=False)
        session = self._session
        claim = to_json(self._claim).encode()
        if ours := [topic for topic, found in self._reader.latest(OWNERS_TOPIC).items() if found == claim]:
            session.transactions.send(OWNERS_TOPIC, ours, [None] * len(ours), partition=0)
        left = Checkpoint(cycle_id=session.checkpoint.cycle_id, next_seq=session.checkpoint.next_seq)
        entries = status.checkpoint_entries(left, session.checkpoint.tables)
        session.store(entries | status.progress_entries(session.progress, {}))
        session.checkpoint = left
        session.progress = {}

    def close(self) -> None:
        session = self._opened
        self._opened = None
        self._cluster.close()
        self._topics.close()
        if session:
            session.transactions.close()

    def obstacle(self) -> Problem | None:
        if self._opened and (delay := self._opened.transactions.throttled):
            fix = f"Raise the producer_byte_rate quota of client {self._settings.identity}, or of its user."
            return Problem(f"A broker delayed the task's writes by {delay:.1f} s to keep them within a quota.", fix)
        needed = {topic.name: topic.rules.replicas_needed for topic in list(self._topics.ready.values())}
        with suppress(Transient):
            existing = self._cluster.metadata().topics
            for topic, least in ({self._settings.status_topic: 1} | needed).items():
                for number, partition in existing[topic].partitions.items() if topic in existing else ():
                    where = f"Partition {number} of topic {topic}"
                    fix = "Bring its brokers back."
                    if partition.leader < 0:
                        return Problem(f"{where} has no leader.", fix)
                    if len(partition.isrs) < least:
                        message = f"{where} has {len(partition.isrs)} replicas in sync; min.insync.replicas is {least}."
                        return Problem(message, fix)
        return None

    def round_trip(self) -> float | None:
        return round_trip_seconds(lambda: self._cluster.metadata(self._settings.status_topic))
