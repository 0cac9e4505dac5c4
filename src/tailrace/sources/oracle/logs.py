"""Chooses the redo logs for a range of SCNs, and proves that none is missing: LogMiner would not say."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from tailrace.drivers.dbapi import Session
from tailrace.model.errors import Gap

_ENDLESS = 2**64
_LOGS_AT_ONCE = 2
_INCARNATION = "RESETLOGS_CHANGE# = (SELECT RESETLOGS_CHANGE# FROM V$DATABASE) AND STANDBY_DEST = 'NO'"
_ONLINE = """
SELECT l.THREAD#, l.SEQUENCE#, l.FIRST_CHANGE#, CASE WHEN l.STATUS <> 'CURRENT' THEN l.NEXT_CHANGE# END, MIN(f.MEMBER)
FROM V$LOG l JOIN V$LOGFILE f ON f.GROUP# = l.GROUP#
WHERE l.STATUS IN ('CURRENT', 'ACTIVE', 'INACTIVE') AND f.STATUS IS NULL
GROUP BY l.THREAD#, l.SEQUENCE#, l.FIRST_CHANGE#, l.NEXT_CHANGE#, l.STATUS
"""
_ARCHIVED = f"""
SELECT THREAD#, SEQUENCE#, FIRST_CHANGE#, NEXT_CHANGE#, NAME FROM V$ARCHIVED_LOG
WHERE NAME IS NOT NULL AND STATUS = 'A' AND NEXT_CHANGE# > :scn AND {_INCARNATION} ORDER BY DEST_ID DESC
"""
_ENDED = (
    f"SELECT MAX(SEQUENCE#) FROM V$ARCHIVED_LOG WHERE THREAD# = :thread AND NEXT_CHANGE# <= :scn AND {_INCARNATION}"
)
_RESTORE = "Restore the archived log and run the task again, or run `tailrace reload TASK --all` to start afresh."


@dataclass(frozen=True, order=True)
class Log:
    thread: int
    sequence: int
    first: int
    next: int
    path: str


def written(session: Session) -> int:
    """Every running instance has written all of its redo through this SCN."""
    return int(session.value("SELECT MIN(LAST_REDO_CHANGE#) FROM V$THREAD WHERE STATUS = 'OPEN'")) - 1


def logs_after(session: Session, scn: int) -> list[Log]:
    """Every log with redo later than `scn`, or a `Gap`."""
    start = scn + 1
    threads = session.rows("SELECT THREAD#, LAST_REDO_CHANGE# FROM V$THREAD")
    # In this order, since a log stays online until it is archived. The archived copy cannot be overwritten.
    records = [*session.rows(_ONLINE), *session.rows(_ARCHIVED, {"scn": start})]
    found = (Log(int(t), int(s), int(first), int(end or _ENDLESS), path) for t, s, first, end, path in records)
    logs = sorted({(log.thread, log.sequence): log for log in found if log.next > start}.values())
    for thread, last in threads:
        own = [log for log in logs if log.thread == thread]
        if not own and (last or 0) > scn:
            raise Gap(f"The source no longer has the redo of thread {thread} from SCN {start}.", _RESTORE)
        for earlier, later in pairwise(own):
            if later.sequence != earlier.sequence + 1:
                raise Gap(f"The source lacks redo log {earlier.sequence + 1} of thread {thread}.", _RESTORE)
        if own and own[0].first > start and not (own[0].sequence == 1 and thread > 1):
            # Unless it is an added instance's first log, it must follow the last: SCNs may jump at a restart.
            ended = session.value(_ENDED, {"thread": thread, "scn": start})
            if ended != own[0].sequence - 1:
                message = f"The source's redo of thread {thread} starts at SCN {own[0].first}; the task needs {start}."
                raise Gap(message, _RESTORE)
    return logs


def last_log_before(session: Session, local: datetime) -> int:
    """The first SCN of the last log that began before this time."""
    queries = (f"V$ARCHIVED_LOG WHERE {_INCARNATION} AND", "V$LOG WHERE STATUS <> 'UNUSED' AND")
    found = [
        session.value(f"SELECT MAX(FIRST_CHANGE#) FROM {q} FIRST_TIME < :moment", {"moment": local}) for q in queries
    ]
    if not any(found):
        raise Gap(f"The source has no redo log from before {local}, by its own clock.")
    return int(max(filter(None, found)))


def window_end(logs: list[Log], after: int, limit: int) -> int:
    """A backlog is mined a few logs at a time."""
    ends = sorted(log.next - 1 for log in logs if log.next - 1 > after)
    if len(ends) < _LOGS_AT_ONCE:
        return limit
    return min(limit, ends[_LOGS_AT_ONCE - 1])
