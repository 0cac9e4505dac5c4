"""Mines the redo a window at a time, and delivers each window's commits in order.

A position's mark is an SCN, and its `resume` says which redo the transactions that were open there still need.
"""

import sqlite3
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from datetime import timedelta
from itertools import groupby
from typing import NamedTuple

from tailrace.drivers.dbapi import DbapiServer, Session, clock_offset, microseconds
from tailrace.model.batch import Chunk
from tailrace.model.errors import Gap, TailraceError, Transient
from tailrace.model.position import Position
from tailrace.model.schema import TableName
from tailrace.model.source import CHUNK_BYTES, Stream
from tailrace.sources.oracle.batches import batches
from tailrace.sources.oracle.changes import Change, Decoder, Wanted, mark
from tailrace.sources.oracle.logs import last_log_before, logs_after, window_end, written
from tailrace.sources.oracle.miner import Miner
from tailrace.sources.oracle.resume import Resume, digest
from tailrace.sources.oracle.transactions import Transaction

LONG_OPEN = timedelta(hours=1)
"""A transaction that has touched no wanted table holds only the logs of so long a time.

It holds that much because a change to one row can take several records, and LogMiner must read them all at once.
"""
_SURVEY_SECONDS = 30


def present(session: Session) -> Position:
    """Whatever commits after the second SCN began after the first, or was open in between."""
    before = int(session.value("SELECT CURRENT_SCN FROM V$DATABASE"))
    oldest = session.value("SELECT MIN(START_SCN) FROM GV$TRANSACTION WHERE START_SCN > 0")
    scn = int(session.value("SELECT CURRENT_SCN FROM V$DATABASE"))
    return Position(mark(scn), str(min(before, int(oldest or before)) - 1))


class _Survey(NamedTuple):
    """What the server said of its open transactions. It can be used once the redo has been mined through `scn`."""

    scn: int
    earliest: int
    """This is before every one of them."""
    long_ago: int
    """This is from `LONG_OPEN` earlier, or more."""


def _names(wanted: Mapping[str, Wanted]) -> dict[TableName, str]:
    return {each.table.name: table for table, each in wanted.items()}


class OracleStream(Stream):
    def __init__(
        self,
        server: DbapiServer,
        root: DbapiServer,
        container: str,
        wanted: Callable[[], Mapping[str, Wanted]],
        after: Position,
    ) -> None:
        self._server = server
        self._root = root
        self._container = container
        self._wanted = wanted
        self._delivered = int(after.mark)
        self._resume = Resume.of(after)
        tables = wanted()
        if self._resume.tables != digest(tables):
            self._resume = self._from_earliest()
        self._mined = self._resume.scn
        self._survey: _Survey | None = None
        self._survey_at = 0.0
        with root.session() as session:
            if self._delivered > (now := int(session.value("SELECT CURRENT_SCN FROM V$DATABASE"))):
                raise Gap(f"The source is at SCN {now}, before position {self._delivered}. Was it restored?")
            logs_after(session, self._resume.scn)
        self._miner = Miner(container, _names(tables))
        self._began_at = self._resume.scn
        self._unseen: Transaction | None = None
        """This stands for the open transactions that began before mining did."""
        if self._resume.earliest < self._resume.scn:
            self._unseen = Transaction(-1, self._resume.earliest + 1, False, self._resume.scn + 1)
        self._chunks = self._follow()

    def read(self, linger: float) -> Chunk:
        try:
            return next(self._chunks)
        except sqlite3.OperationalError as error:
            fix = "Free some space in the temporary folder, or point TMPDIR at a larger disk."
            raise Transient(f"Cannot keep the source's open transactions on disk: {error}.", fix) from error

    def _position(self, scn: int) -> Position:
        return Position(mark(scn), str(self._resume))

    def _from_earliest(self) -> Resume:
        return Resume(self._resume.earliest, self._resume.earliest, is_guess=self._resume.is_guess)

    def _open(self) -> list[Transaction]:
        return [*self._miner.transactions.open.values(), *filter(None, [self._unseen])]

    def _take_survey(self) -> _Survey:
        with self._server.session() as session:
            position = present(session)
        long_ago = 0
        with self._root.session() as session, suppress(Gap):
            long_ago = last_log_before(session, session.value("SELECT SYSDATE FROM DUAL") - LONG_OPEN)
        return _Survey(int(position.mark), Resume.of(position).earliest, long_ago)

    def _follow(self) -> Generator[Chunk, None, None]:
        while True:
            began = time.monotonic()
            if not self._survey and began > self._survey_at:
                self._survey = self._take_survey()
                self._survey_at = began + _SURVEY_SECONDS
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
            tables = _names(wanted)
            if not tables.items() <= self._miner.tables.items():
                self._mine_again(Miner(self._container, tables))
            miner = self._miner
            through = self._mined
            if limit > self._mined:
                start = min([self._mined, *(each.needed_from - 1 for each in self._open())])
                logs = logs_after(session, start)
                through = window_end(logs, self._mined, limit)
                with closing(miner.mine(session, logs, start, self._mined, through)) as mining:
                    for _ in mining:
                        yield Chunk()
                for transaction in miner.transactions.open.values():
                    if not transaction.begun:
                        transaction.needed_from = min(transaction.needed_from, start + 1)
            if self._resume.is_guess and miner.last_unbegun > self._delivered:
                self._guess_earlier(session)
                return True
            offset = clock_offset(session.value("SELECT SYSDATE FROM DUAL")) if miner.commits else None
        commits = sorted(miner.commits, key=lambda commit: commit.scn)
        miner.commits = []
        self._mined = through
        whole: list[Change] = []
        size = 0
        for scn, group in groupby(commits, lambda commit: commit.scn):
            part: list[Change] = []
            for _, moment, transaction in group:
                assert offset is not None
                if scn <= self._delivered:
                    miner.transactions.forget(transaction)
                    continue
                decoder = Decoder(self._server, wanted, scn, microseconds(moment, offset))
                for change in decoder.changes(miner.transactions.changes(transaction), transaction.stale):
                    part.append(change)
                    size += change.size + 200
                    if size >= CHUNK_BYTES:
                        yield from self._overflow(wanted, whole, part, scn)
                        whole = []
                        part = []
                        size = 0
                miner.transactions.forget(transaction)
            whole += part
        self._advance(through, wanted)
        yield Chunk(batches(wanted, whole), self._position(self._delivered))
        return through < limit

    def _overflow(
        self, wanted: Mapping[str, Wanted], whole: list[Change], part: list[Change], scn: int
    ) -> Iterator[Chunk]:
        if scn - 1 > self._delivered:
            self._delivered = scn - 1
            yield Chunk(batches(wanted, whole), self._position(scn - 1))
        yield Chunk(batches(wanted, part))

    def _advance(self, through: int, wanted: Mapping[str, Wanted]) -> None:
        is_guess = self._resume.is_guess
        if self._survey and through >= self._survey.scn:
            is_guess = is_guess and self._survey.earliest < self._resume.scn
            self._let_go(self._survey, is_guess)
            self._survey = None
        self._delivered = max(self._delivered, through)
        if not is_guess:
            scn = min([through, *(each.needed_from - 1 for each in self._open())])
            earliest = min([scn, *(each.first_scn - 1 for each in self._open())])
            self._resume = Resume(scn, earliest, digest(wanted))

    def _let_go(self, survey: _Survey, is_guess: bool) -> None:
        transactions = self._miner.transactions.open
        for slot, transaction in list(transactions.items()):
            # Some of Oracle's own transactions never log an end.
            if transaction.is_idle and transaction.first_scn <= survey.earliest:
                del transactions[slot]
        if self._unseen and survey.earliest >= self._began_at:
            self._unseen = None
        elif self._unseen:
            self._unseen.first_scn = max(self._unseen.first_scn, survey.earliest + 1)
        for transaction in self._open():
            if transaction.is_idle and not is_guess:
                transaction.needed_from = max(transaction.needed_from, survey.long_ago)

    def _mine_again(self, miner: Miner) -> None:
        """What open transactions did to a table that has just joined was passed over."""
        self._miner.transactions.close()
        self._miner = miner
        self._unseen = None
        self._resume = self._from_earliest()
        self._mined = self._resume.scn

    def _guess_earlier(self, session: Session) -> None:
        """A transaction that commits after the starting point began before the mined redo, so go back one log."""
        guess = self._resume.scn
        try:
            earlier = max(log.first for log in logs_after(session, guess - 1) if log.first <= guess) - 1
            logs_after(session, earlier)
        except (Gap, ValueError):
            message = f"A transaction that commits at SCN {self._miner.last_unbegun} began before the oldest redo log."
            raise TailraceError(message, "Restore older logs, give a later --from, or run without it.") from None
        self._resume = Resume(earlier, earlier, is_guess=True)
        self._mine_again(Miner(self._container, self._miner.tables))

    def release(self, position: Position | None) -> None:
        """Oracle keeps its logs by its own policy."""

    def close(self) -> None:
        self._chunks.close()
        self._miner.transactions.close()
