"""Follows the events into transactions, and keeps of each what was not rolled back."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import NamedTuple
from uuid import UUID

from tailrace.model.batch import Op
from tailrace.model.errors import Gap, TailraceError
from tailrace.model.position import Position
from tailrace.model.schema import TableName
from tailrace.sources.mysql.ddl.query_event import Statement, read_statement
from tailrace.sources.mysql.ddl.tokens import tokens, unquoted
from tailrace.sources.mysql.events import Event, Type, inflated, packed
from tailrace.sources.mysql.gtids import Gtid, read_gtids, tagged_gtid
from tailrace.sources.mysql.images import RowEvent
from tailrace.sources.mysql.layout import Layout
from tailrace.sources.mysql.merge_tables import with_part
from tailrace.sources.mysql.place import Place, number_in_file

PREPARED_BYTES = 256 << 20
"""How much of prepared XA transactions is held until they commit. Past it, their tables are mended."""

# By type of event: the operation, whether it has a header of varying length, and whether MariaDB compressed it.
_ROWS = {
    first + index: (op.value, first in (30, 169), first > 160)
    for first in (23, 30, 166, 169)
    for index, op in enumerate((Op.INSERT, Op.UPDATE, Op.DELETE))
}
# These change no row: stop, variables and files for a statement, heartbeats, a row's SQL, checkpoints and the like.
_IDLE = {3, 5, 9, 11, 13, 14, 17, 27, 28, 29, 35, 36, 37, 41, 160, 161, 163, 164}
_HEARTBEATS = (27, 41)
# Plain numbers are quicker to compare with than the members of an enumeration.
_TABLE_MAP = Type.TABLE_MAP.value
_XID = Type.XID.value
_MARIADB_GTID = Type.MARIADB_GTID.value
_MYSQL_GTID = Type.GTID.value
_ANONYMOUS_GTID = Type.ANONYMOUS_GTID.value
_QUERIES = {Type.QUERY.value, Type.COMPRESSED_QUERY.value, Type.LOAD_QUERY.value}
_UPDATE = Op.UPDATE.value
_STANDALONE = 1
_PREPARES_XA = 64
_NO_FOREIGN_KEYS = 2
_CASCADES_ARE_LOGGED = 16
"""From MySQL 9.6, the server itself carries out cascades, unless it is told to leave them to InnoDB."""
_ENDS_STATEMENT = 1
_XA = re.compile(rb"XA (START|END|COMMIT|ROLLBACK) X'(\w*)',X'(\w*)',(-?\d+)")
_mariadb_gtid = struct.Struct("<QIB").unpack_from


class Unlogged(NamedTuple):
    """The log does not say what became of this table, or of any table."""

    table: TableName | None
    reason: str


Step = RowEvent | Statement | Unlogged
_Mapped = tuple[Layout, int] | None
"""A table's layout, and the size of a bitmap of its columns."""


class Transaction(NamedTuple):
    number: int
    time: int
    steps: list[Step]


@dataclass(slots=True)
class _Open:
    number: int
    time: int
    gtid: Gtid | None
    standalone: bool
    """It is one statement, with no commit."""
    two_phase: bool = False
    steps: list[Step] = field(default_factory=list)
    size: int = 0
    handed_over: int = 0
    """How many earlier steps can no longer be taken back."""
    touched: set[TableName] = field(default_factory=set)
    """By those steps."""
    savepoints: dict[str, int] = field(default_factory=dict)


@lru_cache(256)
def _uuid(raw: bytes) -> str:
    return str(UUID(bytes=raw))


class Transactions:
    """`describe` gives the layout in a table map, or None if that table is of no interest.

    `describe_merge` gives it if that table may be a MERGE table, and `notice` is shown each statement before any later
    table map is described.
    """

    def __init__(
        self,
        start: Place,
        server: str,
        describe: Callable[[bytes], Layout | None],
        notice: Callable[[Statement], None],
        describe_merge: Callable[[bytes], Layout | None] = lambda _: None,
    ) -> None:
        self._engine = start.engine
        self._server = server
        self._describe = describe
        self._notice = notice
        self._describe_merge = describe_merge
        self._maps: list[bytes] = []
        """The table maps since the last event of rows."""
        self._file = start.file
        self._offset = start.offset
        self._created = start.created
        self._gtids = None if start.gtids is None else read_gtids(start.engine, start.gtids)
        self._layouts: dict[bytes, _Mapped] = {}
        self._described: dict[bytes, tuple[bytes, _Mapped]] = {}
        """The table id and the layout of each map since the last statement, within one call of `follow`."""
        self._prepared: dict[tuple[bytes, bytes], tuple[Place, _Open]] = {}
        self._hiding: list[TableName] = []
        """The tables with hidden foreign keys that the present statement has mapped, as often as it has."""
        self._finished: list[Transaction] = []
        self._finished_size = 0
        self._advanced = False
        self._start: Place | None = start
        """Until the server has named its own file."""
        self.open: _Open | None = None

    @property
    def place(self) -> Place:
        """After the last whole transaction."""
        gtids = None if self._gtids is None else str(self._gtids)
        return self._start or Place(self._engine, self._server, self._file, self._offset, self._created, gtids)

    def take(self, size: int) -> tuple[list[Transaction], Position | None]:
        """The transactions that have ended. If none has, and the open one has grown to `size`, a part of that."""
        finished = self._finished
        advanced = self._advanced
        current = self.open
        self._finished = []
        self._finished_size = 0
        self._advanced = False
        if advanced:
            here = self.place
            return finished, next((place for place, _ in self._prepared.values()), here).position(here.number)
        if current and current.size >= size and not current.two_phase:
            return [Transaction(current.number, current.time, self._hand_over(current))], None
        return [], None

    def _hand_over(self, current: _Open) -> list[Step]:
        steps = current.steps
        current.steps = []
        current.size = 0
        current.handed_over += len(steps)
        current.touched |= _tables(steps)
        return steps

    def follow(self, events: Iterator[Event], size: int) -> bool:
        """Stops early, and returns true, once about `size` bytes of rows wait to be taken."""
        # Small transactions spend most of their time in this loop, so it keeps at hand what it needs for each event.
        layouts = self._layouts
        maps = self._maps
        described = self._described
        described.clear()
        current = self.open
        for event in events:
            kind = event[1]
            body = event[6]
            if kind == _TABLE_MAP:
                maps.append(body)
                table_id, known = described.get(body) or self._read_map(body)
                layouts[table_id] = known
                if known and known[0].hides_foreign_keys:
                    self._hiding.append(known[0].table)
            elif kind in _ROWS and current:
                op, extended, compressed = _ROWS[kind]
                if len(maps) > 1:
                    self._find_merges()
                maps.clear()
                if self._hiding:
                    self._suspect_cascades(current, op, body)
                if known := layouts[body[:6]]:
                    layout, width = known
                    at = 8 + (body[8] | body[9] << 8) if extended else 8
                    at = at + 1 if body[at] < 0xFB else packed(body, at)[1]
                    end = at + (2 * width if op == _UPDATE else width)
                    images = inflated(body[end:]) if compressed else body[end:]
                    if images:
                        cascades = not body[6] & (_NO_FOREIGN_KEYS | _CASCADES_ARE_LOGGED)
                        place = current.handed_over + len(current.steps)
                        current.steps.append(RowEvent(layout, op, body[at:end], images, cascades, place))
                        current.size += len(images) + 100
                    if current.two_phase:
                        self._limit_prepared(current)
                    elif current.size + self._finished_size >= size:
                        return True
            elif kind == _XID and current:
                self._end(current, event[4])
                current = None
            else:
                self._other(event)
                current = self.open
        return False

    def _read_map(self, body: bytes) -> tuple[bytes, _Mapped]:
        layout = self._describe(body[8:])
        self._described[body] = body[:6], (layout, (len(layout.fields) + 7) // 8) if layout else None
        return self._described[body]

    def _find_merges(self) -> None:
        """A statement that writes through a MERGE table maps the tables beneath it too."""
        mapped = [known[0] for body in self._maps if (known := self._layouts.get(body[:6]))]
        parts = [layout for layout in mapped if layout.is_myisam]
        for body in self._maps if parts else ():
            if whole := self._describe_merge(body[8:]):
                whole = reduce(with_part, parts, whole)
                if whole.parts:
                    self._layouts[body[:6]] = (whole, (len(whole.fields) + 7) // 8)

    def _suspect_cascades(self, current: _Open, op: int, body: bytes) -> None:
        """MariaDB maps each table that a statement may cascade to, although it logs no row of it."""
        if op != Op.INSERT.value and not body[6] & _NO_FOREIGN_KEYS:
            suspects = list(self._hiding)
            known = self._layouts[body[:6]]
            if known and known[0].table in suspects:
                # One map is for these very rows. A table that refers to itself has another.
                suspects.remove(known[0].table)
            reason = "a foreign key that the account cannot see may have cascaded"
            current.steps += [Unlogged(table, reason) for table in dict.fromkeys(suspects)]
        if body[6] & _ENDS_STATEMENT:
            self._hiding.clear()

    def _other(self, event: Event) -> None:
        seconds, kind, server, size, offset, flags, body = event
        current = self.open
        if kind == _MARIADB_GTID:
            sequence, domain, traits = _mariadb_gtid(body)
            self._begin((domain, server, sequence), seconds * 10**6, offset - size, bool(traits & _STANDALONE))
            assert self.open
            self.open.two_phase = bool(traits & _PREPARES_XA)
        elif kind in (_MYSQL_GTID, _ANONYMOUS_GTID):
            gtid = (_uuid(body[1:17]), 0, int.from_bytes(body[17:25], "little")) if kind == _MYSQL_GTID else None
            time = int.from_bytes(body[42:49], "little") & ~(1 << 55)
            self._begin(gtid, time or seconds * 10**6, offset - size, True)
        elif kind in _QUERIES and current:
            if self._query(current, read_statement(kind, flags, body)):
                self._end(current, offset)
        elif kind == Type.TAGGED_GTID:
            self._begin(*tagged_gtid(body), offset - size, True)
        elif kind == Type.XA_PREPARE and current:
            one_phase, _, first, second = struct.unpack_from("<?III", body)
            if not one_phase:
                name = body[13 : 13 + first], body[13 + first : 13 + first + second]
                self._prepared[name] = (self.place, replace(current))
                current.steps = []
            self._end(current, offset)
        elif kind == Type.PARTIAL_JSON_UPDATE and current:
            if known := self._layouts[body[:6]]:
                current.steps.append(Unlogged(known[0].table, "the log has only a part of a JSON value"))
        elif kind == Type.ROTATE:
            # The place moves once the file's first event has said when it was made.
            self._start = self.place
            self._file = body[8:].decode()
            self._offset = int.from_bytes(body[:8], "little")
        elif kind == Type.FORMAT:
            self._created = seconds
            self._start = None
            self._pass(offset)
        elif kind == Type.INCIDENT:
            reason = body[3:].decode(errors="replace") or "no reason is given"
            raise Gap(f"The source noted after {self.place} that its binlog lacks some changes: {reason}.")
        elif kind not in _IDLE:
            message = f"The source's binlog has an unknown or misplaced event, of type {kind}, after {self.place}."
            raise TailraceError(message, "Upgrade Tailrace.")
        else:
            self._pass(0 if kind in _HEARTBEATS else offset)

    def _pass(self, offset: int) -> None:
        if not self.open:
            self._offset = max(offset, self._offset)
            self._advanced = True

    def _begin(self, gtid: Gtid | None, time: int, start: int, standalone: bool) -> None:
        if self.open:
            raise Gap(f"The source's binlog has a transaction without an end after {self.place}.")
        if self._gtids is None:
            number = number_in_file(self._file, start + 1)
        elif gtid is None:
            raise Gap(f"The source's binlog has a transaction without a GTID after {self.place}: gtid_mode was off.")
        elif (number := self._gtids.count_with(gtid)) <= self._gtids.count:
            message = f"The source's binlog has a GTID out of order after {self.place}, so it has two writers."
            raise Gap(message, "Give each writer a gtid_domain_id of its own, then run `tailrace reload TASK --all`.")
        self._layouts.clear()
        self.open = _Open(number, time, gtid, standalone)

    def _end(self, current: _Open, offset: int) -> None:
        if current.steps:
            self._finished.append(Transaction(current.number, current.time, current.steps))
            self._finished_size += current.size
        if self._gtids is not None and current.gtid:
            self._gtids.add(current.gtid)
        self.open = None
        self._offset = offset
        self._advanced = True

    def _query(self, current: _Open, statement: Statement) -> bool:
        """Returns whether it ends the transaction."""
        text = statement.text
        if text == b"BEGIN":
            current.standalone = False
        elif text == b"COMMIT":
            return True
        elif text == b"ROLLBACK":
            self._undo(current, 0)
            return True
        elif text.startswith((b"SAVEPOINT ", b"ROLLBACK TO ")):
            name = unquoted(list(tokens(text.decode(errors="replace")))[-1]).casefold()
            if text.startswith(b"SAVEPOINT"):
                current.savepoints[name] = current.handed_over + len(current.steps)
            else:
                self._undo(current, current.savepoints.get(name, -1))
        elif xa := _XA.match(text):
            return self._two_phase(current, xa[1], (bytes.fromhex(xa[2].decode()), bytes.fromhex(xa[3].decode())))
        else:
            self._notice(statement)
            self._described.clear()
            current.steps.append(statement)
            current.size += len(text)
            # CREATE TABLE ... SELECT has its rows after it.
            return current.standalone and not text.endswith(b" START TRANSACTION")
        return False

    def _undo(self, current: _Open, kept: int) -> None:
        """A statement stays, as it may have written to a table that cannot roll back."""
        cut = max(kept - current.handed_over, 0)
        undone = current.steps[cut:]
        lost = kept < current.handed_over
        current.steps[cut:] = [step for step in undone if not isinstance(step, RowEvent)]
        reason = "a part of a large transaction was rolled back"
        current.steps += [Unlogged(table, reason) for table in (current.touched | _tables(undone) if lost else ())]

    def _two_phase(self, current: _Open, verb: bytes, name: tuple[bytes, bytes]) -> bool:
        if verb in (b"START", b"END"):
            current.standalone = False
            current.two_phase = True
            return False
        _, prepared = self._prepared.pop(name, (None, None))
        if verb == b"COMMIT":
            unseen = Unlogged(None, "an XA transaction has committed that was prepared before the task began")
            current.steps += prepared.steps if prepared else [unseen]
            current.size += prepared.size if prepared else 0
        return True

    def _limit_prepared(self, current: _Open) -> None:
        if current.size + sum(held.size for _, held in self._prepared.values()) > PREPARED_BYTES:
            others = [step for step in self._hand_over(current) if not isinstance(step, RowEvent)]
            doubts = [Unlogged(table, "an XA transaction was too large to hold") for table in current.touched]
            current.steps = list(dict.fromkeys([*others, *doubts]))


def _tables(steps: list[Step]) -> set[TableName]:
    layouts = {step.layout for step in steps if isinstance(step, RowEvent)}
    return {each.table for layout in layouts for each in (layout, *layout.parts)}
