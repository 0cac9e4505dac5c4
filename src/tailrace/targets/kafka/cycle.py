"""One cycle: one Kafka transaction, or several if it outlasts what the broker allows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import Checkpoint, CycleRecord, Rejection, TableState, to_json
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow, Stale, TailraceError
from tailrace.model.target import Care, Cycle, Written
from tailrace.targets.kafka import status
from tailrace.targets.kafka.cluster import Cluster
from tailrace.targets.kafka.connect import joined
from tailrace.targets.kafka.envelope import Fault, Messages, Stamp
from tailrace.targets.kafka.owners import Owners, taken
from tailrace.targets.kafka.progress import Progress, Sending
from tailrace.targets.kafka.settings import OWNERS_TOPIC, Settings
from tailrace.targets.kafka.topics import Topic, Topics
from tailrace.targets.kafka.transactions import Transactions

SPLIT_AT = 0.5
"""The share of its time limit after which a Kafka transaction is committed early."""
SLICE_BYTES = 16 << 20
"""About how much is encoded at once."""
_ENVELOPE_BYTES = 500
_RECORD_BYTES = 128
"""No less than what Kafka's own headers add to a message."""


@dataclass
class Session:
    """An open target, and what it has last committed."""

    settings: Settings
    cluster: Cluster
    topics: Topics
    owners: Owners
    transactions: Transactions
    checkpoint: Checkpoint
    progress: dict[str, Progress]
    claimed: set[str] = field(default_factory=set)

    def require_no_rival(self, topic: str) -> None:
        """Stops the task and suspends no table, so that putting `topic` right loses no change."""
        if topic not in self.claimed and (rival := self.owners.recent_rival(topic)):
            problem = taken(topic, rival)
            raise TailraceError(problem.message, problem.fix)

    def claim(self, topics: Collection[str]) -> None:
        """In the open transaction, which must then end soon, since it holds up every task that reads the owners."""
        if topics:
            self.cluster.ensure(OWNERS_TOPIC, 1, status.CONFIGURATION)
            claim = to_json(status.Claim(self.settings.task, self.settings.target))
            self.transactions.send(OWNERS_TOPIC, list(topics), [claim] * len(topics), partition=0)
            self.claimed.update(topics)

    def store(self, entries: status.Entries) -> None:
        """Commits the open transaction with these."""
        self.transactions.send(self.settings.status_topic, list(entries), list(entries.values()), partition=0)
        self.transactions.commit()


class KafkaCycle(Cycle):
    def __init__(self, session: Session, cycle_id: int) -> None:
        self._session = session
        self._id = cycle_id
        self._sending: dict[str, Sending] = {}
        self._topics: set[str] = set()
        # Early commits may have used numbers that the engine believes to be free.
        self._next_seq = session.checkpoint.next_seq
        self._ended = False

    @cached_property
    def _states(self) -> dict[str, TableState]:
        """They are as the last cycle left them, which an early commit does not change."""
        return _by_destination(self._session.checkpoint)

    def write(self, table: Destination, batch: Batch, care: Care) -> Written:
        session = self._session
        written = Written()
        name = str(table.name)
        if not len(batch):
            return written
        # The truncate that starts a load has no columns, unlike one from the log.
        is_of_load = bool(batch.ops[0] == Op.LOAD) or not batch.layout
        loading = care.continues_load or (is_of_load and not care.mending)
        if name not in self._sending:
            session.require_no_rival(session.settings.topic(table.name))
        topic = session.topics.of(table, loading or care.mending, care.continues_load)
        self._topics.add(topic.name)
        self._next_seq = max(self._next_seq, care.first_seq)
        if name not in self._sending:
            stored = session.progress.get(name)
            if stored and care.continues_load:
                raise Stale("a part of an instalment of its load reached Kafka before a failure")
            progress = stored if stored and not loading else Progress(loading=loading)
            self._sending[name] = Sending(name, progress, self._states.get(name))
            if stored and loading and batch.ops[0] == Op.LOAD:
                truncate = Batch.of(batch.table, Op.TRUNCATE, Rows(1), batch.marks[0].as_py(), int(batch.times[0]))
                self._write_slice(topic, truncate, care, Written())
        for part in _slices(batch, topic):
            if session.transactions.age > SPLIT_AT:
                self._commit_early()
            self._write_slice(topic, part, care, written)
        return written

    def _write_slice(self, topic: Topic, batch: Batch, care: Care, written: Written) -> None:
        session = self._session
        table = topic.envelopes.table
        truncates = batch.is_op(Op.TRUNCATE)
        if truncates.any() and not session.settings.options.truncates:
            batch = batch.take(~truncates)
            if not len(batch):
                return
        stamp = Stamp(session.settings.task, session.checkpoint.source, self._id, self._next_seq, care.mending)
        self._next_seq += 2 * len(batch)
        messages = topic.envelopes.messages(batch, stamp, topic.key_frame, topic.value_frame)
        rejected: dict[int, Rejection] = {}
        for fault in [*messages.faults, *_refused(topic, messages)]:
            for change in fault.changes.tolist():
                rejected.setdefault(change, _rejection(table, batch, change, fault))
                if not care.isolate:
                    raise BadRow(f"Bad row in {rejected[change]}")
        if rejected:
            messages = messages.take(np.flatnonzero(~np.isin(messages.changes, list(rejected))))
        written.rejected += rejected.values()
        written.rows += len(batch) - len(rejected)
        count = len(messages.changes)
        if count and not care.mending:
            ops = pa.array(messages.ops).view(pa.binary(1))
            signatures = joined([batch.marks.take(messages.changes), ops, messages.subjects.fill_null(b"")])
            last = batch.marks[messages.changes[-1]].as_py()
            if skipped := self._sending[str(table.name)].already_sent(signatures, last):
                messages = messages.take(np.arange(skipped, count))
        if count:
            session.topics.send(topic, messages, session.transactions)

    def _commit_early(self) -> None:
        checkpoint = self._session.checkpoint
        progress = dict(self._session.progress)
        for name, sending in self._sending.items():
            if sending.progress.sent.count:
                state = self._states.get(name)
                progress[name] = replace(sending.progress, since=state.since if state else "")
        self._store(checkpoint, (), None, progress)

    def commit(
        self,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        rejected: Sequence[Rejection],
    ) -> None:
        session = self._session
        position = str(checkpoint.position or "")
        progress = {}
        states = _by_destination(checkpoint) if session.progress else {}
        for name, stored in session.progress.items():
            sending = self._sending.get(name) or Sending(name, stored, self._states.get(name))
            if remainder := sending.remainder(states.get(name), position):
                progress[name] = remainder
        if rejected:
            topic = session.settings.exceptions_topic
            session.cluster.ensure(topic, 1, {"cleanup.policy": "delete", "retention.ms": "-1"})
            exceptions = [status.exception(session.settings.task, self._id, rejection) for rejection in rejected]
            session.transactions.send(topic, [rejection.table for rejection in rejected], exceptions, partition=0)
        session.claim(self._topics - session.claimed)  # A change to `topic` brings new ones without an evolution.
        self._store(checkpoint, changed, record, progress)
        self._ended = True

    def _store(
        self,
        checkpoint: Checkpoint,
        changed: Collection[str],
        record: CycleRecord | None,
        progress: dict[str, Progress],
    ) -> None:
        session = self._session
        checkpoint = replace(checkpoint, next_seq=max(checkpoint.next_seq, self._next_seq))
        entries = status.checkpoint_entries(checkpoint, changed, record)
        session.store(entries | status.progress_entries(session.progress, progress))
        session.checkpoint = checkpoint
        session.progress = progress

    def abort(self) -> None:
        if not self._ended:
            self._ended = True
            self._session.transactions.abort()
            # Whoever mends a bad row may do so by changing its topic's settings.
            self._session.topics.ready.clear()


def _by_destination(checkpoint: Checkpoint) -> dict[str, TableState]:
    states: dict[str, TableState] = {}
    for state in checkpoint.tables.values():
        if state.destination:
            states.setdefault(str(state.destination.name), state)
    return states


def _slices(batch: Batch, topic: Topic) -> Iterator[Batch]:
    names = sum(len(name) + 4 for name in topic.envelopes.table.names)
    frames = len(topic.key_frame[0]) + len(topic.value_frame[0])
    message_bytes = _ENVELOPE_BYTES + frames + 2 * names + batch.nbytes // len(batch)
    step = max(SLICE_BYTES // message_bytes, 1)
    for start in range(0, len(batch), step):
        yield batch if step >= len(batch) else batch.take(np.arange(start, min(start + step, len(batch))))


def _refused(topic: Topic, messages: Messages) -> Iterator[Fault]:
    """Messages that the broker would not take, found here since its refusal would not say which."""
    parts = (messages.keys, messages.values, messages.other_keys)
    sizes = sum((pc.binary_length(part).fill_null(0).to_numpy() for part in parts), np.int64(_RECORD_BYTES))
    if (large := np.flatnonzero(sizes > topic.rules.largest_message)).size:
        limit = f"{topic.rules.largest_message:,}"
        reason = f"its message is too large for topic {topic.name}, whose max.message.bytes allows {limit}"
        yield Fault(None, reason, messages.changes[large])
    if "compact" in topic.rules.policy:
        reason = f"the compacted topic {topic.name} cannot take a truncate; `truncates: false` leaves them out"
        yield Fault(None, reason, messages.changes[messages.ops == Op.TRUNCATE])


def _rejection(table: Destination, batch: Batch, change: int, fault: Fault) -> Rejection:
    if batch.ops[change] == Op.TRUNCATE:
        return Rejection(str(table.name), {}, None, fault.reason, {})
    row = (batch.old if batch.ops[change] == Op.DELETE else batch.new).take(np.array([change]))
    return Rejection(str(table.name), row.row(0, table.key), fault.column, fault.reason, row.row(0, table.names))
