"""A task's rows in the capture control tables. As for an Apply program, they start capture and hold pruning."""

import hashlib
import secrets
from collections.abc import Collection

from tailrace.drivers.db2 import quote
from tailrace.drivers.dbapi import DbapiServer
from tailrace.model.schema import TableName

_OUR_SIGNALS = "SIGNAL_TYPE = 'USER' AND SIGNAL_SUBTYPE = ?"
_OURS = "APPLY_QUAL = ? AND SET_NAME = 'TAILRACE'"


class Subscription:
    def __init__(self, server: DbapiServer, schema: str, task: str) -> None:
        self._server = server
        self.qualifier = "TAILRACE" + hashlib.sha256(task.encode()).hexdigest()[:10].upper()
        self.register = quote(schema, "IBMSNAP_REGISTER")
        self.members = quote(schema, "IBMSNAP_PRUNCNTL")
        self.sets = quote(schema, "IBMSNAP_PRUNE_SET")
        self.signals = quote(schema, "IBMSNAP_SIGNAL")

    def _members(self) -> dict[TableName, tuple[bytes | None, str]]:
        query = f"SELECT SOURCE_OWNER, SOURCE_TABLE, SYNCHPOINT, MAP_ID FROM {self.members} WHERE {_OURS}"
        rows = self._server.rows(query, [self.qualifier])
        return {TableName(owner.rstrip(), name.rstrip()): (lsn, map_id) for owner, name, lsn, map_id in rows}

    def _released(self) -> bytes | None:
        lsn: bytes | None = self._server.value(f"SELECT SYNCHPOINT FROM {self.sets} WHERE {_OURS}", [self.qualifier])
        return lsn

    def floors(self) -> dict[str, bytes]:
        """Changes count from when the program answered our signal, and until we or the retention limit free them."""
        released = self._released() or b""
        members = self._members()
        query = f"SELECT SOURCE_OWNER, SOURCE_TABLE, CD_OLD_SYNCHPOINT FROM {self.register} WHERE STATE = 'A'"
        floors = {}
        for owner, bare, oldest in self._server.rows(query + " AND SOURCE_VIEW_QUAL = 0 AND GLOBAL_RECORD = 'N'"):
            name = TableName(owner.rstrip(), bare.rstrip())
            started = members.get(name, (None, ""))[0]
            if oldest and started and any(started):
                floors[str(name)] = max(oldest, started, released)
        return floors

    def follow(self, tables: Collection[TableName], width: int) -> None:
        """Subscribes to exactly these. `width` is that of an LSN."""
        server = self._server
        members = self._members()
        zero = bytes(width)
        if tables and self._released() is None:
            server.run(
                f"INSERT INTO {self.sets} (TARGET_SERVER, APPLY_QUAL, SET_NAME, SYNCHPOINT) "
                "VALUES ('TAILRACE', ?, 'TAILRACE', ?)",
                [self.qualifier, zero],
            )
        running = self.floors()
        for name in members:
            if name not in tables:
                where = f"{_OURS} AND SOURCE_OWNER = ? AND SOURCE_TABLE = ?"
                server.run(f"DELETE FROM {self.members} WHERE {where}", [self.qualifier, *name])
        for name in tables:
            if str(name) not in running:
                map_id = members[name][1] if name in members else self._add(name, zero)
                server.run(f"UPDATE {self.members} SET SYNCHPOINT = ? WHERE MAP_ID = ?", [zero, map_id])
                self._send("CMD", "CAPSTART", map_id)

    def _send(self, kind: str, subtype: str, text: str) -> None:
        self._server.run(
            f"INSERT INTO {self.signals} (SIGNAL_TIME, SIGNAL_TYPE, SIGNAL_SUBTYPE, SIGNAL_INPUT_IN, SIGNAL_STATE) "
            "VALUES (CURRENT_TIMESTAMP, ?, ?, ?, 'P')",
            [kind, subtype, text],
        )

    def signal(self) -> str:
        """Marks the present in the log, and returns the token to ask `answer` with."""
        token = secrets.token_hex(8)
        self._send("USER", self.qualifier, token)
        return token

    def answer(self, token: str) -> bytes | None:
        """The LSN of that mark, once the program has read it. It is given once."""
        where = f"{self.signals} WHERE {_OUR_SIGNALS} AND SIGNAL_INPUT_IN = ?"
        values = [self.qualifier, token]
        lsn: bytes | None = self._server.value(f"SELECT SIGNAL_LSN FROM {where} AND SIGNAL_STATE <> 'P'", values)
        if lsn:
            self._server.run(f"DELETE FROM {where}", values)
        return lsn

    def _add(self, name: TableName, zero: bytes) -> str:
        server = self._server
        taken = [text.strip() for (text,) in server.rows(f"SELECT MAP_ID FROM {self.members}")]
        map_id = str(1 + max((int(text) for text in taken if text.isdigit()), default=0))
        where = "SOURCE_OWNER = ? AND SOURCE_TABLE = ? AND SOURCE_VIEW_QUAL = 0"
        (change_table,) = server.rows(f"SELECT CD_OWNER, CD_TABLE FROM {self.register} WHERE {where}", name)
        server.run(
            f"INSERT INTO {self.members} (TARGET_SERVER, SET_NAME, CNTL_SERVER, TARGET_STRUCTURE, SOURCE_VIEW_QUAL, "
            "TARGET_OWNER, TARGET_TABLE, SOURCE_OWNER, SOURCE_TABLE, PHYS_CHANGE_OWNER, PHYS_CHANGE_TABLE, "
            "APPLY_QUAL, SYNCHPOINT, MAP_ID) "
            "VALUES ('TAILRACE', 'TAILRACE', 'TAILRACE', 8, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [*name, *name, *change_table, self.qualifier, zero, map_id],
        )
        return map_id

    def release(self, lsn: bytes) -> None:
        statement = f"UPDATE {self.sets} SET SYNCHPOINT = ?, SYNCHTIME = CURRENT_TIMESTAMP WHERE {_OURS}"
        self._server.run(statement, [lsn, self.qualifier])

    def remove(self) -> bool:
        found = self._released() is not None or bool(self._members())
        for relation in (self.members, self.sets):
            self._server.run(f"DELETE FROM {relation} WHERE {_OURS}", [self.qualifier])
        self._server.run(f"DELETE FROM {self.signals} WHERE {_OUR_SIGNALS}", [self.qualifier])
        return found
