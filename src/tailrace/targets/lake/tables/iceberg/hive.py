"""What pyiceberg's Hive catalog needs to work on Hive 4 and to come through a crash or a takeover."""

import re
from typing import Any

from hive_metastore import ttypes
from pyiceberg.exceptions import CommitFailedException
from thrift.Thrift import TApplicationException

from tailrace.model.errors import TableError

_AGENT = "Tailrace"
_LOCK_TIMEOUT_MS = 300_000
"""This is Hive's default for `hive.txn.timeout`, which it enforces only where its housekeeping runs."""


class _Session:
    """One connection. It changes some of the calls that pyiceberg makes, and passes the others on."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._lock_id = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def get_table(self, dbname: str, tbl_name: str) -> Any:
        try:
            return self._get_table(dbname, tbl_name)
        except ttypes.NoSuchObjectException:
            self._require_valid(dbname)
            self._require_valid(tbl_name)
            raise

    def _require_valid(self, name: str) -> None:
        """Hive itself would say so only when the table is created, which is after its load."""
        if re.fullmatch(r"[\w/]+", name, re.ASCII):
            return
        if self._is_hive_4() and name.isascii() and name.isprintable() and "\\" not in name:
            return
        raise TableError(f"Hive takes no name such as {name}.", "Give it one of a-z, 0-9 and _ with `as`.")

    def _get_table(self, dbname: str, tbl_name: str) -> Any:
        try:
            return self._client.get_table(dbname, tbl_name)
        except TApplicationException as error:
            # Hive 4.0.1 removed that call.
            if error.type != TApplicationException.UNKNOWN_METHOD:
                raise
        return self._client.get_table_req(ttypes.GetTableRequest(dbName=dbname, tblName=tbl_name)).table

    def lock(self, request: Any) -> Any:
        request.agentInfo = _AGENT
        response = self._client.lock(request)
        self._lock_id = response.lockid
        if response.state == ttypes.LockState.WAITING:
            self._release_abandoned(request.component[0])
        return response

    def _release_abandoned(self, table: Any) -> None:
        """A lock outlives its connection, so a task that was killed in a commit would keep its successor out."""
        request = ttypes.ShowLocksRequest(dbname=table.dbname.lower(), tablename=table.tablename.lower())
        locks = [lock for lock in self._client.show_locks(request).locks if lock.agentInfo == _AGENT]
        # Our own lock, which is the newest, tells the metastore's time.
        now = max((lock.lastheartbeat for lock in locks), default=0)
        for lock in locks:
            if lock.lockid < self._lock_id and now - lock.lastheartbeat >= _LOCK_TIMEOUT_MS:
                self._client.unlock(ttypes.UnlockRequest(lock.lockid))

    def _is_hive_4(self) -> bool:
        major = self._client.getVersion().partition(".")[0]
        return bool(major.isdecimal() and int(major) >= 4)

    def alter_table_with_environment_context(
        self, dbname: str, tbl_name: str, new_tbl: Any, environment_context: Any
    ) -> None:
        # Hive compares columns by position, so it would refuse to drop one that has another type after it.
        # The setting holds for this connection only.
        self._client.setMetaConf("hive.metastore.disallow.incompatible.col.type.changes", "false")
        # A writer that has lost its lock would undo every commit that was made since. Hive 4 could be asked to check
        # that in the commit itself, but 4.0.1 then fails every commit if its database cannot compare CLOBs.
        try:
            self._client.heartbeat(ttypes.HeartbeatRequest(lockid=self._lock_id, txnid=0))
        except ttypes.NoSuchLockException as error:
            raise CommitFailedException("The lock has expired.") from error
        self._client.alter_table_with_environment_context(dbname, tbl_name, new_tbl, environment_context)


class HiveClient:
    """Stands in for the client of a `HiveCatalog`, which connects anew for each request."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def __enter__(self) -> _Session:
        return _Session(self._client.__enter__())

    def __exit__(self, *error: object) -> None:
        self._client.__exit__(*error)
