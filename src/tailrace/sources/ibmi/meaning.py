"""What each journal entry means for a file's rows."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tailrace.model.batch import Op
from tailrace.sources.ibmi.journal import Entry, Journal, Point, Wanted

BEFORE_IMAGES = ("UB", "BR")
DELETES = ("DL", "DR")
INSERTS = ("PT", "PX")

_HARMLESS = {
    "R": {"IL"},
    # Opens, closes, saves, forces, attributes, and the bookkeeping around a clear or a reorganization.
    "F": {"OP", "CL", "DE", "CH", "CE", "MS", "SS", "FD", "EP", "JP", "JC", "CB", "IU", "IT"},
    # Saves, authority, constraints, triggers, access paths and attributes.
    "D": {"DH", "DW", "GC", "GO", "GT", "GV", "RV", "AC", "DC", "TC", "TD", "TG", "ID", "DJ", "LF", "ZB"},
}
_RENUMBERING = ("RG", "RM")
_CLEAR_AT = 108
_CLEARS = (b"\xf8", b"\xf3")


class Change(NamedTuple):
    op: Op
    old: Entry | None
    new: Entry | None
    entry: Entry


def matters(entry: Entry) -> bool:
    """A clear under commitment control is surrounded by entries that are flagged to be ignored."""
    harmless = _HARMLESS.get(entry.code)
    return harmless is not None and entry.type not in harmless and not (entry.ignored and entry.code != "R")


def renumbers(entry: Entry) -> bool:
    return entry.code == "F" and entry.type in _RENUMBERING


def clears(entry: Entry) -> bool:
    fast = entry.type == "CG" and bool(entry.cycle) and entry.data[_CLEAR_AT : _CLEAR_AT + 1] in _CLEARS
    return fast or entry.type == "CR"


def abandoned(entries: Iterable[Entry], end: Entry) -> list[Entry]:
    """A rollback that was ended early leaves some of its changes in place. `end` says so, here for each file."""
    return [end._replace(object=name) for name in dict.fromkeys(entry.object for entry in entries)]


def savepoint_of(entry: Entry) -> int:
    """The sequence number that a rollback to a savepoint goes back to."""
    return int(entry.data[:20].decode("cp037"))


def changes(entries: Iterable[Entry], before: dict[tuple[str, str, int], Entry]) -> Iterator[Change]:
    """`before` holds the before images whose after images are still to come. What is not understood is stale."""
    for entry in entries:
        kind = entry.type
        if entry.code != "R":
            yield Change(Op.TRUNCATE if clears(entry) else Op.STALE, None, None, entry)
        elif kind in INSERTS:
            yield Change(Op.INSERT, None, entry, entry)
        elif kind in BEFORE_IMAGES:
            before[entry.place] = entry
        elif kind in ("UP", "UR"):
            old = before.pop(entry.place, None)
            yield Change(Op.UPDATE if old or kind == "UP" else Op.INSERT, old, entry, entry)
        elif kind in DELETES:
            yield Change(Op.DELETE, entry, None, entry)
        else:
            yield Change(Op.STALE, None, None, entry)


def transaction(journal: Journal, cycle: int, end: Point, wanted: Wanted) -> Iterator[Entry]:
    """Reads a transaction again, a page at a time, without what it rolled back to savepoints."""
    start = journal.start_of(cycle, end)
    ours = f"COMMIT_CYCLE = {cycle}"
    rollbacks = journal.scan(start, end, Wanted(), f"{ours} AND JOURNAL_ENTRY_TYPE = 'SU'", sparse=True)
    undone = sorted(((savepoint_of(entry), entry.sequence) for _, page in rollbacks for entry in page), reverse=True)
    for _, page in journal.scan(start, end, wanted, ours):
        for entry in filter(matters, page):
            while undone and undone[-1][1] < entry.sequence:
                undone.pop()
            if not undone or entry.sequence < undone[-1][0]:
                yield entry
