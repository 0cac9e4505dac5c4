"""One direction of two-way replication, for one cycle.

A change applies as it is if the target's row equals its old image. While that always holds, both sides have walked
the same steps in some order, and so end on the same row. Where it does not, the rule decides, and the key is in
dispute: this side *asks* the other for its row, through the log, until an *answer* shows equal rows with no change
under way between them. An ask is kept in the messages table until then, so a restart loses none.
"""

import hashlib
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.tables.route import Route
from tailrace.engine.two_way.conflicts import Row, Rule
from tailrace.model.batch import Batch, Mask, Op, Rows, as_mask
from tailrace.model.changelog import timestamps
from tailrace.model.destination import Destination
from tailrace.model.errors import TableError, TailraceError
from tailrace.model.fold import fold
from tailrace.model.key_events import KeyEvents, codes
from tailrace.model.row_sets import is_among, keys_of
from tailrace.model.target import Care, Cycle
from tailrace.model.two_way import CONFLICTS, MESSAGES

Message = dict[str, Any]
Write = Callable[[Route, Batch], None]

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Pair:
    """What a task knows of itself and of the task in the other direction."""

    task: str
    rule: Rule
    source_site: str
    target_site: str
    messages: str
    """The id of the source's messages table."""


@dataclass
class _Mail:
    """What the other side has said about one key in this cycle."""

    key: dict[str, str | None]
    asks: list[Message] = field(default_factory=list)
    answers: dict[str, Message] = field(default_factory=dict)


@dataclass(frozen=True)
class _Conflict:
    key: Mapping[str, str | None]
    source_row: Row
    target_row: Row
    source_won: bool


@dataclass(frozen=True)
class _Images:
    """One side's state of some keys: for each a row, or no row."""

    rows: Rows
    exists: Mask

    def row(self, index: int, table: Destination) -> Row:
        return self.rows.row(index, table.names) if self.exists[index] else None

    def equals(self, other: "_Images", table: Destination) -> Mask:
        same_cells = ~self.rows.differs(other.rows, table.names)
        return np.where(self.exists & other.exists, same_cells, self.exists == other.exists)


class TwoWay:
    def __init__(self, pair: Pair, cycle: Cycle, cycle_id: int, write: Write) -> None:
        self._pair = pair
        self._cycle = cycle
        self._cycle_id = cycle_id
        self._write = write
        self._echoes: set[str] = set()
        """The marks of the source's transactions that the task in the other direction wrote."""
        self._mail: list[Message] = []
        self._touched: dict[str, list[pa.Array]] = defaultdict(list)
        """The encoded keys that this cycle has had changes for, by route."""
        self._origin_written = False

    def receive(self, batches: Iterable[Batch], after: str, through: str) -> None:
        """Reads the other side's messages. Call it for each segment before `local`, which needs the marks of origin."""
        for batch in batches:
            if batch.table != self._pair.messages:
                continue
            from_our_target = as_mask(pc.equal(batch.new.column("peer"), self._pair.target_site))
            messages = batch.take(batch.has_new & from_our_target)
            bodies = messages.new.column("body").to_pylist()
            for mark, body in zip(messages.marks.to_pylist(), bodies, strict=True):
                self._echoes.add(mark)
                if after < mark <= through:
                    self._read(json.loads(body))

    def _read(self, message: Message) -> None:
        if message["kind"] != "origin":
            self._mail.append(message)
        elif message["format_version"] > FORMAT_VERSION:
            raise TailraceError("The task in the other direction runs a newer Tailrace.", "Upgrade this one too.")
        elif message["rule"] != self._pair.rule.opposite:
            raise TailraceError(
                f"This task has `on_conflict: {self._pair.rule}`, and task {message['task']} has `{message['rule']}`.",
                "Give both the same `latest`, or one source_wins and the other target_wins. Then run `tailrace drop` "
                "on both and start them again.",
            )

    def local(self, batch: Batch) -> Batch:
        """Returns the batch without the changes that came from our own target."""
        if not self._echoes:
            return batch
        echoed = as_mask(pc.is_in(batch.marks, pa.array(self._echoes, pa.string())))
        return batch.take(~echoed)

    def _post(self, op: Op, ids: Sequence[str], bodies: Sequence[Message] = ()) -> None:
        """Writes or deletes rows of the target's messages table, which the other side reads from the log."""
        if not ids:
            return
        self._write_origin()
        rows = _id_rows(ids)
        if op is not Op.DELETE:
            rows = rows.with_cells({"body": pa.array(map(json.dumps, bodies), pa.string())})
        rows = rows.with_constants({"peer": self._pair.source_site})
        self._cycle.write(MESSAGES, Batch.of("", op, rows, "", 0), Care())

    def _write_origin(self) -> None:
        """A cycle's first write is its mark of origin, by which the other side knows not to send the cycle back."""
        if self._origin_written:
            return
        self._origin_written = True
        origin = {
            "kind": "origin",
            "task": self._pair.task,
            "rule": str(self._pair.rule),
            "format_version": FORMAT_VERSION,
            # An update that changed nothing might not be logged.
            "nonce": secrets.token_hex(8),
        }
        self._post(Op.UPDATE, [self._id("origin")], [origin])

    def _id(self, *parts: object) -> str:
        return hashlib.md5(repr((self._pair.task, *parts)).encode(), usedforsecurity=False).hexdigest()

    def _ask_ids(self, route: Route, keys: Rows) -> list[str]:
        return [self._id(route.name, key) for key in keys.encode(route.destination.key).to_pylist()]

    def _lock(self, table: Destination, keys: Rows) -> _Images:
        rows = self._cycle.lock(table, keys)
        return _Images(rows, ~rows.lacks(table.key))

    def apply(self, route: Route, batch: Batch, ask_for_loaded: bool = False) -> None:
        """Writes a batch, lets the rule decide its conflicts, and asks about the keys that are in dispute.

        With `ask_for_loaded`, a loaded row that the target lacks is in dispute, as it may just have been deleted.
        """
        table = route.destination
        if batch.is_op(Op.TRUNCATE).any():
            fix = "Truncate it on the other side too, with both quiet. In future, use DELETE."
            raise TableError("It was truncated, which cannot be reconciled with writes on the other side.", fix)
        touched, broken = _keys_and_breaks(batch, table)
        self._touched[route.name].append(touched.encode(table.key))
        # A change from the other side voids our ask about its key.
        self._post(Op.DELETE, self._ask_ids(route, touched))

        keys, old, new = _net_steps(batch, touched, table)
        current = self._lock(table, keys)
        as_expected = current.equals(old, table)
        already_applied = current.equals(new, table)
        accepted = as_expected & ~already_applied
        conflicts = []
        for index in np.flatnonzero(~as_expected & ~already_applied).tolist():
            source_row = new.row(index, table)
            target_row = current.row(index, table)
            source_won = self._pair.rule.prefers_source(table, source_row, target_row)
            accepted[index] = source_won
            conflicts.append(_Conflict(keys.row(index, table.key), source_row, target_row, source_won))

        if accepted.any():
            ops = np.where(new.exists, np.where(current.exists, Op.UPDATE, Op.INSERT), Op.DELETE).astype(np.uint8)
            changes = Batch.of(batch.table, Op.UPDATE, new.rows, batch.marks[-1].as_py(), int(batch.times[-1]))
            self._write(route, replace(changes, ops=ops, old=keys).take(accepted))
        self._record(table, conflicts)

        if batch.is_op(Op.LOAD).all():
            disputed = ~already_applied & (current.exists | ask_for_loaded)
        else:
            disputed = ~as_expected | as_mask(pc.is_in(keys.encode(table.key), broken))
        asks = []
        for index in np.flatnonzero(disputed).tolist():
            kept = new if accepted[index] else current
            asks.append(_ask(table, keys.row(index, table.key), kept.row(index, table)))
        self._post(Op.UPDATE, self._ask_ids(route, keys.take(disputed)), asks)

    def _record(self, table: Destination, conflicts: Sequence[_Conflict]) -> None:
        if not conflicts:
            return
        now = timestamps(np.array([time.time_ns() // 1000]))[0].as_py()
        common = [self._pair.task, str(self._cycle_id), now, str(table.name)]
        records = []
        for conflict in conflicts:
            winner = "source" if conflict.source_won else "target"
            versions = [_json(conflict.source_row), _json(conflict.target_row)]
            records.append([*common, _json(conflict.key), winner, *versions])
        rows = Rows.from_tuples(CONFLICTS.names, records)
        self._cycle.write(CONFLICTS, Batch.of("", Op.INSERT, rows, "", 0), Care())

    def letters(self, routes: Iterable[Route]) -> list[tuple[Route, list[_Mail]]]:
        """Sorts what was received by route and key. A table that does not stream will be merged by its next load."""
        if not self._mail:
            return []
        by_name: dict[tuple[str, ...], Route] = {}
        for route in routes:
            name = route.shape.table.name
            by_name[tuple(name)] = route
            # MySQL's databases may have different names, so a table is also known without its schema.
            by_name[(name.name,)] = route
        found: dict[str, tuple[Route, dict[str, _Mail]]] = {}
        for message in self._mail:
            addressee = by_name.get(tuple(message["table"])) or by_name.get(tuple(message["table"][1:]))
            if addressee is None:
                continue
            _, by_key = found.setdefault(addressee.name, (addressee, {}))
            mail = by_key.setdefault(json.dumps(message["key"], sort_keys=True), _Mail(message["key"]))
            if message["kind"] == "ask":
                mail.asks.append(message)
            elif message["kind"] == "answer":
                mail.answers[message["nonce"]] = message
        return [(route, list(by_key.values())) for route, by_key in found.values()]

    def reply(self, route: Route, letters: Sequence[_Mail]) -> None:
        """Answers the other side's asks and acts on its answers. Call it after all of the cycle's changes."""
        table = route.destination
        keys = Rows.from_tuples(table.key, [[mail.key.get(name) for name in table.key] for mail in letters])
        ask_ids = self._ask_ids(route, keys)
        current = self._lock(table, keys)
        open_asks = self._cycle.lock(MESSAGES, _id_rows(ask_ids)).column("body").to_pylist()
        touched = pa.concat_arrays([pa.array([], pa.binary()), *self._touched[route.name]])
        busy = as_mask(pc.is_in(keys.encode(table.key), touched))

        asks: dict[str, Message] = {}
        answers: dict[str, Message] = {}
        settled = []
        lost = []
        for index, (ask_id, mail) in enumerate(zip(ask_ids, letters, strict=True)):
            our_row = current.row(index, table)
            open_ask = json.loads(open_asks[index] or "null")
            dispute = _Dispute(self._pair.rule, table, our_row, open_ask)
            answer, ask = dispute.settle(mail, bool(busy[index]))
            if answer:
                answers[self._id("answer", ask_id)] = answer
            if ask:
                asks[ask_id] = ask
            elif open_asks[index] and not dispute.asked:
                settled.append(ask_id)
            if dispute.row != our_row:
                lost.append(_Conflict(mail.key, dispute.row, our_row, source_won=True))

        self._post(Op.DELETE, settled)
        self._post(Op.UPDATE, [*asks, *answers], [*asks.values(), *answers.values()])
        # An answer only has to pass through the log, so it is deleted at once.
        self._post(Op.DELETE, list(answers))
        if lost:
            self._write(route, _source_rows(table, lost))
            self._record(table, lost)


class _Dispute:
    """Holds our row of one key, and our ask if that is still open. A change from the other side closes the ask."""

    def __init__(self, rule: Rule, table: Destination, row: Row, asked: Message | None) -> None:
        self._rule = rule
        self._table = table
        self.row = row
        self.asked = asked

    def _yield_to(self, theirs: Row) -> None:
        """Takes the other side's row, if the rule prefers it."""
        # While a new column has reached only one side, the rows cannot be compared.
        comparable = theirs is None or set(theirs) == set(self._table.names)
        if comparable and self._rule.prefers_source(self._table, theirs, self.row):
            self.row = theirs

    def settle(self, mail: _Mail, busy: bool) -> tuple[Message | None, Message | None]:
        """Returns an answer and a new ask, where either is due. `busy` says that the key changed in this cycle."""
        for ask in mail.asks:
            # The other side has seen the row that we still have, and differs, so no change under way will mend that.
            if not busy and "seen" in ask and ask["seen"] == self.row:
                self._yield_to(ask["row"])
                self.asked = None
        new_ask = self._take_answer(mail)
        if not mail.asks:
            return None, new_ask
        answer = _ask(self._table, mail.key, self.row)
        answer |= {"kind": "answer", "nonce": mail.asks[-1]["nonce"], "busy": busy}
        return answer, new_ask

    def _take_answer(self, mail: _Mail) -> Message | None:
        """Acts on the answer to our ask, and returns the next ask if the key is still in dispute."""
        asked = self.asked
        if not asked:
            # Our ask was voided while its answer was on the way, so the answer proves nothing.
            return _ask(self._table, mail.key, self.row) if mail.answers else None
        answer = mail.answers.get(asked["nonce"])
        if not answer:
            return None
        if answer["busy"]:
            return _ask(self._table, mail.key, self.row)
        self.asked = None
        if answer["row"] == asked["row"]:
            return None
        if self.row == asked["row"]:
            self._yield_to(answer["row"])
        return _ask(self._table, mail.key, self.row) | {"seen": answer["row"]}


def _ask(table: Destination, key: Row, row: Row) -> Message:
    return {"kind": "ask", "table": table.name, "key": key, "row": row, "nonce": secrets.token_hex(8)}


def _id_rows(ids: Sequence[str]) -> Rows:
    return Rows.from_tuples(["id"], [[id_] for id_ in ids])


def _json(row: Row) -> str | None:
    return None if row is None else json.dumps(row)


def _source_rows(table: Destination, conflicts: Sequence[_Conflict]) -> Batch:
    """Returns the changes that give the target the source's side of each conflict."""
    ops = []
    values = []
    for conflict in conflicts:
        if conflict.source_row is None:
            ops.append(Op.DELETE)
        elif conflict.target_row is None:
            ops.append(Op.INSERT)
        else:
            ops.append(Op.UPDATE)
        cells = conflict.source_row or conflict.key
        values.append([cells.get(name) for name in table.names])
    changes = Batch.of("", Op.UPDATE, Rows.from_tuples(table.names, values), "", 0)
    return replace(changes, ops=np.array(ops, np.uint8))


def _net_steps(batch: Batch, touched: Rows, table: Destination) -> tuple[Rows, _Images, _Images]:
    """Returns every key that the batch touches, with the source's state of it before the batch and after."""
    net = fold(batch, table.key, table.names)
    keys = keys_of(net, table.key)
    # A key that came and went within the batch is an empty step, from no row to no row.
    passing = touched.take(~is_among(touched, [keys], table.key))
    no_rows = Rows(len(passing))
    absent = np.zeros(len(passing), np.bool_)
    old = _Images(Rows.concat([net.old, no_rows]), np.append(net.has_old, absent))
    new = _Images(Rows.concat([net.new, no_rows]), np.append(net.has_new, absent))
    return Rows.concat([keys, passing]), old, new


def _keys_and_breaks(batch: Batch, table: Destination) -> tuple[Rows, pa.Array]:
    """Returns each key of the batch once, and in encoded form the keys whose history has a break.

    At a break a change does not start from where the last one ended, because our own write came between them.
    """
    events = KeyEvents.of(batch, table.key)
    images = events.images(batch, table.names)
    value = codes(images.encode(table.names))
    same_side_twice = events.is_old == np.roll(events.is_old, 1)
    starts_elsewhere = events.is_old & (value != np.roll(value, 1))
    breaks = ~events.first & (same_side_twice | starts_elsewhere)
    keys = images.select(table.key)
    return keys.take(events.first), keys.take(breaks).encode(table.key)
