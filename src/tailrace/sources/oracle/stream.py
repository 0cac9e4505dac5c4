"""Mines the redo a window at a time, and delivers each window's commits in order.

A position's mark is an SCN, and its `resume` is an SCN before every transaction that was open there.
"""

import sqlite3
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import groupby

from tailrace.drivers.dbapi import DbapiServer, Session, clock_offset, microseconds
from tailrace.model.batch import Chunk
from tailrace.model.errors import Gap, TailraceError, Transient
from tailrace.model.position import Position
from tailrace.model.source import CHUNK_BYTES, Stream
from tailrace.sources.oracle.changes import Change, Decoder, Wanted, batches, mark
from tailrace.sources.oracle.logs import logs_after, window_end, written
from tailrace.sources.oracle.miner import Miner

GUESSED = "?"
"""Ends a `resume` that may be too late, as after `run --from`."""

_SURVEY_SECONDS = 30


def present(session: Session) -> Position:
    """Whatever commits after the second SCN began after the first, or was open in between."""
    before = int(session.value("SELECT CURRENT_SCN FROM V$DATABASE"))
    oldest = session.value("SELECT MIN(START_SCN) FROM GV$TRANSACTION WHERE START_SCN > 0")
    scn = int(session.value("SELECT CURRENT_SCN FROM V$DATABASE"))
    return Position(mark(scn), str(min(before, int(oldest or before)) - 1))


def resume_of(position: Position) -> int:
    return int(position.resume.removesuffix(GUESSED) or position.mark)


class OracleStream(Stream):
    def __init__(
        self,
        server: DbapiServer,
        root: DbapiServer,
        container: str,
        wanted: Callable[[], Mapping[str, Wanted]],
        after: Position,
    ) -> None:
        self._server, self._root, self._container, self._wanted = server, root, container, wanted
        self._delivered, self._resume = int(after.mark), resume_of(after)
        self._guess = self._resume if after.resume.endswith(GUESSED) else None
        self._mined = self._resume
        self._survey: Position | None = None
        self._survey_at = 0.0
        with root.session() as session:
            if self._delivered > (now := int(session.value("SELECT CURRENT_SCN FROM V$DATABASE"))):
                raise Gap(f"The source is at SCN {now}, before position {self._delivered}. Was it restored?")
            logs_after(session, self._resume)
        self._miner = Miner(container, {})
        self._chunks = self._follow()

    def read(self, linger: float) -> Chunk:
        try:
            return next(self._chunks)
        except sqlite3.OperationalError as error:
            fix = "Free some space in the temporary folder, or point TMPDIR at a larger disk."
            raise Transient(f"Cannot keep the source's open transactions on disk: {error}.", fix) from error

    def _position(self, scn: int) -> Position:
        return Position(mark(scn), f"{self._resume}{'' if self._guess is None else GUESSED}")

    def _follow(self) -> Generator[Chunk, None, None]:
        while True:
            began = time.monotonic()
            if not self._survey and began > self._survey_at:
                with self._server.session() as session:
                    self._survey, self._survey_at = present(session), began + _SURVEY_SECONDS
            behind = yield from self._window()
            if not behind:
                # Each window makes LogMiner read the current log again, so it gets at most half of the time.
                time.sleep(min(max(time.monotonic() - began, 0.02), 1))

    def _window(self) -> Generator[Chunk, None, bool]:
        """Returns whether more redo is waiting."""
        with self._root.session() as session:
            limit = written(session)
            # Read after the limit: a table that is wanted later is loaded as of a later SCN.
            wanted = self._wanted()
            tables = {each.table.name: table for table, each in wanted.items()}
            if not tables.items() <= self._miner.tables.items():
                self._mine_again(Miner(self._container, tables))
            miner, through = self._miner, self._mined
            if limit > self._mined:
                start = min([self._mined, *(each.first_scn - 1 for each in miner.transactions.open.values())])
                logs = logs_after(session, start)
                through = window_end(logs, self._mined, limit)
                with closing(miner.mine(session, logs, start, self._mined, through)) as mining:
                    for _ in mining:
                        yield Chunk()
            if self._guess is not None and miner.last_unbegun > self._delivered:
                self._guess_earlier(session)
                return True
            offset = clock_offset(session.value("SELECT SYSDATE FROM DUAL")) if miner.commits else None
        commits, miner.commits, self._mined = sorted(miner.commits, key=lambda commit: commit.scn), [], through
        whole: list[Change] = []
        size = 0
        for scn, group in groupby(commits, lambda commit: commit.scn):
            part: list[Change] = []
            for _, moment, transaction in group:
                assert offset is not None
                decoder = Decoder(self._server, wanted, scn, microseconds(moment, offset))
                fresh = scn > self._delivered
                for change in (
                    decoder.changes(miner.transactions.changes(transaction), transaction.stale) if fresh else ()
                ):
                    part.append(change)
                    size += change.size + 200
                    if size >= CHUNK_BYTES:
                        yield from self._overflow(wanted, whole, part, scn)
                        whole, part, size = [], [], 0
                miner.transactions.forget(transaction)
            whole += part
        self._advance(through)
        yield Chunk(batches(wanted, whole), self._position(self._delivered))
        return through < limit

    def _overflow(
        self, wanted: Mapping[str, Wanted], whole: list[Change], part: list[Change], scn: int
    ) -> Iterator[Chunk]:
        if scn - 1 > self._delivered:
            self._delivered = scn - 1
            yield Chunk(batches(wanted, whole), self._position(scn - 1))
        yield Chunk(batches(wanted, part))

    def _advance(self, through: int) -> None:
        transactions = self._miner.transactions
        if self._survey and through >= int(self._survey.mark):
            # Some of Oracle's own transactions never log an end.
            oldest, self._survey = resume_of(self._survey), None
            for slot, transaction in list(transactions.open.items()):
                if transaction.first_scn <= oldest and not (transaction.changes or transaction.stale):
                    del transactions.open[slot]
            if self._guess is not None and oldest >= self._guess:
                self._guess = None
        self._delivered = max(self._delivered, through)
        if self._guess is None:
            self._resume = min([through, *(each.first_scn - 1 for each in transactions.open.values())])

    def _mine_again(self, miner: Miner) -> None:
        self._miner.transactions.close()
        self._miner, self._mined = miner, self._resume

    def _guess_earlier(self, session: Session) -> None:
        """A transaction that commits after the starting point began before the mined redo, so go back one log."""
        try:
            earlier = max(log.first for log in logs_after(session, self._resume - 1) if log.first <= self._resume) - 1
            logs_after(session, earlier)
        except (Gap, ValueError):
            message = f"A transaction that commits at SCN {self._miner.last_unbegun} began before the oldest redo log."
            raise TailraceError(message, "Restore older logs, give a later --from, or run without it.") from None
        self._guess = self._resume = earlier
        self._mine_again(Miner(self._container, self._miner.tables))

    def release(self, position: Position | None) -> None:
        """Oracle keeps its logs by its own policy."""

    def close(self) -> None:
        self._chunks.close()
        self._miner.transactions.close()
