"""Decodes pgoutput (protocol 1) a column at a time, across all the messages of a read."""

import hashlib
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailrace.model.batch import Batch, Indices, Op, Relation, Rows
from tailrace.model.errors import TailraceError
from tailrace.model.schema import TableName
from tailrace.sources.postgres.tuples import Buffer, read_tuples

EPOCH = 946_684_800_000_000  # PostgreSQL counts microseconds from the year 2000.

ReadName = Callable[[bytes], str]
"""Decodes the name of a table or a column."""

_HEX = np.frombuffer(b"".join(b"%02X" % byte for byte in range(256)), np.uint16)
_OPS = np.zeros(256, np.uint8)
_OPS[list(b"IUD")] = Op.INSERT, Op.UPDATE, Op.DELETE
_KNOWN = np.zeros(256, np.bool_)
_KNOWN[list(b"BCIUDTRYOk")] = True
_BEGIN, _COMMIT, _RELATION, _TRUNCATE, _KEEPALIVE, _NEW = b"BCRTkN"

Attribute = tuple[str, int, int, bool]
"""Name, type, modifier, and whether old rows carry it."""


def mark(lsn: int) -> str:
    return f"{lsn >> 32:08X}/{lsn & 0xFFFFFFFF:08X}"


def lsn_of(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def logged_types(attributes: Sequence[Attribute]) -> dict[str, str]:
    return {name: f"{type_}/{modifier}" for name, type_, modifier, _ in attributes}


def signature(identity: str, attributes: Sequence[Attribute]) -> str:
    return hashlib.sha256(repr((identity, list(attributes))).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Relation:
    identity: str
    names: tuple[str, ...]
    key: tuple[str, ...]
    signature: str
    described: Relation


@dataclass(frozen=True)
class Decoded:
    batches: list[Batch]
    used: int
    """How many of the messages were decoded. The others must be given again, with what follows them."""
    lsn: int | None
    """Everything before here has been decoded. None inside a transaction."""
    xids: Indices
    first_xids: list[int]
    """Of the first change of each batch."""


class Decoder:
    def __init__(self, header: int, read_name: ReadName) -> None:
        self._header = header
        self._read_name = read_name
        self._relations: dict[int, _Relation] = {}
        self._in_transaction = False
        self._open = (0, 0, 0)  # The commit position, time and id of the latest transaction begun.
        self._parts: dict[int, set[str]] = {}

    def decode(self, data: bytearray, starts: Indices) -> Decoded:
        """`starts` has the offset of each CopyData message in `data`, which this takes over."""
        buffer = Buffer(data)
        keepalive = buffer.byte[starts] == _KEEPALIVE
        kinds = np.where(keepalive, _KEEPALIVE, buffer.byte[starts + self._header])
        bodies = starts + (self._header + 1)
        if not _KNOWN[kinds].all():
            unknown = chr(kinds[~_KNOWN[kinds]][0])
            raise TailraceError(f"The source sent a message of unknown type {unknown!r}.", "Upgrade Tailrace.")

        depth = np.cumsum((kinds == _BEGIN).view(np.int8) - (kinds == _COMMIT).view(np.int8)) + self._in_transaction
        between = np.flatnonzero(depth == 0)
        # Descriptions of tables stay with the change that they announce.
        ends = between if len(between) else np.flatnonzero(~np.isin(kinds, list(b"RYk")))
        used = int(ends[-1]) + 1 if len(ends) else 0
        reached = np.where(keepalive[between], starts[between] + 1, bodies[between] + 9)
        lsn = int(buffer.i64[reached].max()) if len(between) else None
        kinds = kinds[:used]
        bodies = bodies[:used]
        self._in_transaction = bool(depth[used - 1]) if used else self._in_transaction

        begins = bodies[kinds == _BEGIN]
        commits = np.append(self._open[0], buffer.i64[begins])
        times = np.append(self._open[1], buffer.i64[begins + 8] + EPOCH)
        xids = np.append(self._open[2], buffer.u32[begins + 16])
        self._open = (int(commits[-1]), int(times[-1]), int(xids[-1]))
        # A transaction is in a snapshot if its commit record starts before the snapshot's position.
        marks = _marks(commits + 1)
        transaction = np.cumsum(kinds == _BEGIN)

        batches = []
        first_xids = []
        for oid, relation, messages, op in self._runs(buffer, kinds, bodies):
            ops = _OPS[kinds[messages]] if op is None else np.full(1, op, np.uint8)
            new, old = _images(buffer, relation, ops, bodies[messages] + 4) if op is None else (Rows(1), Rows(1))
            of = transaction[messages]
            batch = Batch(str(oid), ops, new, old, marks.take(of), times[of], relation.names, relation.signature)
            batch = replace(batch, relation=relation.described)
            batches.append(replace(batch, parts=frozenset(self._parts.pop(oid))) if oid in self._parts else batch)
            first_xids.append(int(xids[of[0]]))
        return Decoded(batches, used, lsn, xids, first_xids)

    def _runs(
        self, buffer: Buffer, kinds: Indices, bodies: Indices
    ) -> Iterator[tuple[int, _Relation, Indices, Op | None]]:
        """Each table's row messages, cut wherever its layout changes or it is truncated."""
        rows = np.flatnonzero(_OPS[kinds])
        oids = buffer.u32[bodies[rows]].astype(np.uint32)
        order = np.argsort(oids, kind="stable")
        tables, firsts = np.unique(oids[order], return_index=True)
        waiting = dict(zip(tables.tolist(), np.split(rows[order], firsts[1:]), strict=False))

        def before(oid: int, message: int) -> Iterator[tuple[int, _Relation, Indices, None]]:
            if oid in waiting and (count := int(np.searchsorted(waiting[oid], message))):
                yield oid, self._relations[oid], waiting[oid][:count], None
                waiting[oid] = waiting[oid][count:]

        telling = np.flatnonzero((kinds != _KEEPALIVE) & (kinds != ord("Y")))
        for place in np.flatnonzero((kinds[telling] == _RELATION) | (kinds[telling] == _TRUNCATE)).tolist():
            message = int(telling[place])
            at = int(bodies[message])
            if kinds[message] == _TRUNCATE:
                for oid in struct.unpack_from(f">{buffer.u32[at]}I", buffer.data, at + 5):
                    yield from before(oid, message)
                    yield oid, self._relations[oid], np.array([message]), Op.TRUNCATE
                continue
            oid, relation = _relation(buffer.data, at, self._read_name)
            if self._relations.get(oid) != relation:
                yield from before(oid, message)
            else:
                relation = replace(relation, described=replace(relation.described, repeated_at=time.monotonic()))
            self._relations[oid] = relation
            # A change to a partition is announced as root, partition, then a row of the root.
            following = int(telling[place + 1])
            if _OPS[kinds[following]] and (root := int(buffer.u32[bodies[following]])) != oid:
                yield from before(root, following)
                if _logs_too_little(self._relations[oid], self._relations[root]):
                    yield root, self._relations[root], np.array([following]), Op.STALE
                self._parts.setdefault(root, set()).add(str(oid))
        for oid in waiting:
            yield from before(oid, len(kinds))


def _logs_too_little(leaf: _Relation, root: _Relation) -> bool:
    return leaf.identity != "f" and (root.identity == "f" or set(leaf.key) != set(root.key))


def _marks(lsns: Indices) -> pa.Array:
    digits = _HEX[lsns.astype(">u8").view(np.uint8)].view(np.uint8).reshape(-1, 16)
    text = np.full((len(lsns), 17), ord("/"), np.uint8)
    text[:, :8] = digits[:, :8]
    text[:, 9:] = digits[:, 8:]
    offsets = np.arange(0, text.size + 1, 17, dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(lsns), [None, pa.py_buffer(offsets), pa.py_buffer(text)])


def _relation(data: bytearray, at: int, read_name: ReadName) -> tuple[int, _Relation]:
    (oid,) = struct.unpack_from(">I", data, at)
    schema_end = data.index(0, at + 4)
    name_end = data.index(0, schema_end + 1)
    table = TableName(read_name(bytes(data[at + 4 : schema_end])), read_name(bytes(data[schema_end + 1 : name_end])))
    at = name_end + 1
    identity, count = struct.unpack_from(">ch", data, at)
    at += 3
    attributes: list[Attribute] = []
    for _ in range(count):
        end = data.index(0, at + 1)
        type_, modifier = struct.unpack_from(">Ii", data, end + 1)
        attributes.append((read_name(bytes(data[at + 1 : end])), type_, modifier, bool(data[at] & 1)))
        at = end + 9
    names = tuple(name for name, *_ in attributes)
    key = tuple(name for name, *_, in_key in attributes if in_key)
    described = Relation(str(table), logged_types(attributes), () if identity == b"f" else key)
    return oid, _Relation(identity.decode(), names, key, signature(identity.decode(), attributes), described)


def _images(buffer: Buffer, relation: _Relation, ops: NDArray[np.uint8], at: Indices) -> tuple[Rows, Rows]:
    """New and old rows. Each message has an old tuple, a new one, or both in that order."""
    has_old = buffer.byte[at] != _NEW
    has_new = ops != Op.DELETE.value
    old = Rows(len(ops))
    if has_old.any():
        old, at = read_tuples(buffer, relation.names, relation.key, at, has_old)
    new, _ = read_tuples(buffer, relation.names, relation.names, at, has_new)
    if ops.max() == Op.INSERT:
        return new, old
    # The old key is left out when it did not change, and a large new value when the old row has it.
    new = new.filled_from(old, relation.key)
    if not has_old.all():
        cells = {name: pc.if_else(has_old, old.column(name), new.cells[name]) for name in relation.key}
        old = Rows(len(ops), cells)
    return new, old
