"""Finds the position that `run --from` means: a time, a mark, or an entry of a receiver."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from tailrace.model.errors import UsageError
from tailrace.model.position import Position
from tailrace.sources.ibmi import meaning
from tailrace.sources.ibmi.catalog import File
from tailrace.sources.ibmi.clock import Clock
from tailrace.sources.ibmi.journal import CLOCK_FORMAT, Journal, Point, Wanted
from tailrace.sources.ibmi.positions import NOWHERE, position_of

_MARK = re.compile(r"(\d{8}T\d{6}\.\d{6})-\S+-\d{20}(\+\d{12})?")
_ENTRY = re.compile(r"([^/:\s]{1,10})/([^/:\s]{1,10}):([0-9]{1,20})")
_FROM_FIX = "Give a time, a position that `tailrace status` has shown, or LIBRARY/RECEIVER:SEQUENCE."


def locate(
    start: str | datetime, journals: Sequence[Journal], files: Sequence[File], clock: Clock, now: datetime
) -> Position:
    """`now` is the system's local time."""
    if isinstance(start, datetime):
        moment = start.astimezone(clock.zone).replace(tzinfo=None)
        if clock.repeats(moment):
            raise UsageError(f"The system's clock showed {moment} twice.", _FROM_FIX)
        mark = f"{moment:{CLOCK_FORMAT}}"
    else:
        mark = _mark_of(start, journals)
        try:
            moment = datetime.strptime(mark.partition("-")[0], CLOCK_FORMAT)
        except ValueError:
            raise UsageError(f"{start} is not a position in a journal.", _FROM_FIX) from None
    points = {}
    for journal in journals:
        if not (point := journal.before(moment)) or moment > now + timedelta(hours=1):
            raise UsageError(f"The receivers of {journal.name} do not hold {start}.", "Run without --from.")
        points[journal.name] = journal.through(point, mark)
        _require_unaltered(journal, points[journal.name], files)
    reached = [journal.mark(points[journal.name].clock, points[journal.name].sequence) for journal in journals]
    return position_of(max(reached, default=NOWHERE), points)


def _mark_of(text: str, journals: Sequence[Journal]) -> str:
    if _MARK.fullmatch(text):
        return text
    if match := _ENTRY.fullmatch(text.upper()):
        for journal, receiver in ((found, kept) for found in journals for kept in found.kept()):
            if receiver.name == match.group(1, 2) and receiver.first <= int(match[3]) <= receiver.last + 1:
                point = journal.at(receiver, int(match[3]))
                return journal.mark(max(point.clock, receiver.attached_at), point.sequence)
    raise UsageError(f"{text} is not a position in these tables' journals.", _FROM_FIX)


def _require_unaltered(journal: Journal, start: Point, files: Sequence[File]) -> None:
    """Entries are decoded by today's catalog, which can differ from theirs at the same record length."""
    named = {file.object: file.name for file in files}
    where = "JOURNAL_CODE = 'D' AND JOURNAL_ENTRY_TYPE = 'CG'"
    for _, entries in journal.scan(start, None, Wanted(files), where, sparse=True):
        for entry in entries:
            if meaning.matters(entry) and not meaning.clears(entry):
                message = (
                    f"{named[entry.object]} was altered at {entry.time}, so its earlier entries cannot be decoded."
                )
                raise UsageError(message, "Start after that, or run without --from.")
