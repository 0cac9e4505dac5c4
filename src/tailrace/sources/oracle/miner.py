"""Mines one range of SCNs, and sorts its rows into transactions."""

import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from tailrace.drivers.dbapi import Record, Session
from tailrace.drivers.oracle import error_number, literal
from tailrace.model.errors import Gap, TailraceError, Transient
from tailrace.model.schema import TableName
from tailrace.sources.oracle.logs import Log, last_log_before, logs_after, written
from tailrace.sources.oracle.transactions import LARGE_WRITES, Code, Mined, Transaction, Transactions

_ADD = "BEGIN DBMS_LOGMNR.ADD_LOGFILE(LOGFILENAME => :path, OPTIONS => DBMS_LOGMNR.ADDFILE); END;"
_START = (
    "BEGIN DBMS_LOGMNR.START_LOGMNR(STARTSCN => :low, ENDSCN => :high, "
    "OPTIONS => DBMS_LOGMNR.DICT_FROM_ONLINE_CATALOG + DBMS_LOGMNR.NO_ROWID_IN_STMT); END;"
)
_END = "BEGIN DBMS_LOGMNR.END_LOGMNR(); END;"
_CONTENTS = """
SELECT SCN, TIMESTAMP, XID, OPERATION_CODE, SEG_OWNER, TABLE_NAME, ROW_ID, "ROLLBACK", CSF, STATUS, INFO, SQL_REDO
FROM V$LOGMNR_CONTENTS WHERE SCN > :low AND SCN <= :high AND (OPERATION_CODE = 34 OR STATUS = 1343 OR {})
"""
# A log was switched, archived or overwritten after it was listed.
_MOVED = (308, 310, 312, 334, 1284, 1285, 1289, 1291, 1292)
# LogMiner's dictionary was busy or its session has run out of something, which a new connection cures.
_PASSING = (604, 1001, 1327, 1333, 1371, 4036)
_PASSING_INTERNAL = re.compile(r"ORA-00600.*(krvrdGetUID|krvrdccs)")
_CORRUPT = 1343
_CHANGES = (Code.INSERT, Code.DELETE, Code.UPDATE)
# Internal work, row locks, and the pieces of a large value or of XML, which is read whole instead.
_IGNORED = (0, 10, 11, 25, 28, 29, 69, 70, 71, 92, 93)
_MOST_LISTED = 1000
_HARMLESS = re.compile(
    r"(?is)\s*(grant|revoke|comment|analyze|(no)?audit|(create|alter|drop)\s+(unique\s+|bitmap\s+)?index"
    r'|alter\s+table\s+("[^"]*"|[\w.$#])+\s+add\s+(supplemental\s+log|constraint|partition))\s'
)
_TRUNCATE = re.compile(r"(?i)\s*truncate\s+table\s")


class Commit(NamedTuple):
    scn: int
    time: datetime
    transaction: Transaction


class Miner:
    def __init__(self, container: str, tables: Mapping[TableName, str]) -> None:
        """`tables` gives the id of each that is wanted."""
        self.tables = tables
        self.transactions = Transactions()
        self.commits: list[Commit] = []
        self.last_unbegun = 0
        """The SCN of the last commit of a transaction that began before mining did."""
        self._query = _CONTENTS.format(_filter(container, tables))
        self._pieces: list[str] = []

    def mine(
        self, session: Session, logs: Sequence[Log], start: int, after: int, through: int
    ) -> Generator[None, None, None]:
        """Takes the rows in (after, through], and pauses between pieces. LogMiner itself reads from after `start`."""
        try:
            for log in logs:
                if log.first <= through:
                    session.run(_ADD, {"path": log.path})
            session.run(_START, {"low": start + 1, "high": through})
            with closing(session.pieces(self._query, {"low": after, "high": through})) as pieces:
                for piece in pieces:
                    for record in piece:
                        self._take(record)
                    yield
            session.run(_END)
        except TailraceError as error:
            if error_number(error) in _MOVED:
                fix = "If this lasts, an archived log was deleted behind Oracle's back: run CROSSCHECK in RMAN."
                raise Transient(error.message, fix) from error
            if error_number(error) in _PASSING or _PASSING_INTERNAL.search(error.message):
                raise Transient(error.message) from error
            raise
        if self._pieces:
            raise Transient(f"LogMiner ended in the middle of a statement, at SCN {through}.")

    def _take(self, record: Record) -> None:
        scn, time, xid, code, owner, name, row_id, undoes, continued, status, info, sql = record
        scn = int(scn)
        code = int(code)
        transactions = self.transactions
        if code == Code.MISSING_SCN or status == _CORRUPT:
            raise Gap(f"LogMiner reports missing or corrupt redo at SCN {scn}.")
        if continued or self._pieces:
            self._pieces.append(sql or "")
            if continued:
                return
            sql = "".join(self._pieces)
            self._pieces = []
        if code == Code.START:
            transactions.begin(xid, scn)
        elif code in (Code.COMMIT, Code.ROLLBACK):
            ended = transactions.end(xid)
            if code == Code.COMMIT and not (ended and ended.begun):
                self.last_unbegun = scn
            if ended and code == Code.COMMIT and not ended.is_idle:
                self.commits.append(Commit(scn, time, ended))
            elif ended:
                transactions.forget(ended)
        elif code == Code.MARKER:
            if not transactions.of(xid, scn).changes:  # GoldenGate's, which never ends.
                transactions.end(xid)
        elif (table := self.tables.get(TableName(owner, name))) and code not in _IGNORED:
            text, is_valid = _decoded(sql or "")
            change = Mined(table, code, row_id or "", text)
            if code == Code.DDL:
                self._take_ddl(change, scn, time)
                return
            transaction = transactions.of(xid, scn)
            if code in _CHANGES and undoes:
                transactions.undo(transaction, change)
            elif code not in (*_CHANGES, *LARGE_WRITES) or (status == 2 and info and code in _CHANGES):
                transaction.stale[table] = f"LogMiner cannot decode operation {code} ({info or 'no reason given'})"
            elif not is_valid:
                transaction.stale[table] = "the redo has text that is not valid in the database's encoding"
            else:
                transactions.add(transaction, change)

    def _take_ddl(self, change: Mined, scn: int, time: datetime) -> None:
        """DDL has the table to itself, and commits at once."""
        if not _HARMLESS.match(change.sql):
            transaction = self.transactions.new(scn, begun=True)
            if _TRUNCATE.match(change.sql):
                self.transactions.add(transaction, change)
            else:
                transaction.stale[change.table] = "it was altered"
            self.commits.append(Commit(scn, time, transaction))


def _decoded(sql: str) -> tuple[str, bool]:
    """Also says whether it is valid. The driver escapes bytes that it cannot decode, as where a piece cuts a letter."""
    raw = sql.encode(errors="surrogateescape")
    try:
        return raw.decode(), True
    except UnicodeDecodeError:
        return raw.decode(errors="replace"), False


def last_scn_before(session: Session, local: datetime) -> int:
    """The redo has times only to the second, so all of the second that holds `local` comes after this SCN."""
    moment = local.replace(microsecond=0)
    low = last_log_before(session, moment)
    logs = logs_after(session, low - 1)
    high = max(min(written(session), min(log.next for log in logs if log.first >= low) - 1), low)
    for log in logs:
        if log.first <= high:
            session.run(_ADD, {"path": log.path})
    session.run(_START, {"low": low, "high": high})
    scn = session.value("SELECT MAX(SCN) FROM V$LOGMNR_CONTENTS WHERE TIMESTAMP < :moment", {"moment": moment})
    session.run(_END)
    return int(scn or low - 1)


def _filter(container: str, tables: Iterable[TableName]) -> str:
    tests = ["OPERATION_CODE IN (6, 7, 27, 36)"]
    for owner, group in groupby(sorted(tables), lambda table: table.schema):
        names = [literal(table.name) for table in group]
        for at in range(0, len(names), _MOST_LISTED):
            tests.append(
                f"(SEG_OWNER = {literal(owner)} AND TABLE_NAME IN ({', '.join(names[at : at + _MOST_LISTED])}))"
            )
    within = f"SRC_CON_NAME = {literal(container)} AND " if container else ""
    return f"({within}({' OR '.join(tests)}))"
