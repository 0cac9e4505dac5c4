"""Copies large objects, which the log does not carry."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial

from tailrace.drivers.postgres.arrays import run
from tailrace.drivers.postgres.connection import Connection, Server, quote
from tailrace.migration.contract import Left, Moved
from tailrace.migration.postgres import notes
from tailrace.migration.postgres.restorer import Restorer, attempt
from tailrace.migration.postgres.traits import USER_SCHEMA
from tailrace.model.errors import TailraceError
from tailrace.model.schema import TableName

_NOTE = "large object "
_PIECE_BYTES = 8 << 20

_OBJECTS = """
SELECT oid::bigint, ARRAY['ALTER LARGE OBJECT ' || oid || ' OWNER TO ' || lomowner::regrole] || ARRAY(
    SELECT format('GRANT %s ON LARGE OBJECT %s TO %s', privilege_type, oid,
                  CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM aclexplode(lomacl) WHERE grantee <> lomowner)
FROM pg_largeobject_metadata ORDER BY oid
"""
_EXISTS = "SELECT FROM pg_largeobject_metadata WHERE oid = %s::oid"
_REFERRING_COLUMNS = f"""
SELECT nspname, relname, attname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
WHERE 'oid'::regtype IN (t.oid, typbasetype) AND attnum > 0 AND NOT attisdropped AND relkind IN ('r', 'p')
  AND NOT relispartition AND {USER_SCHEMA}
"""


def _counted(count: int) -> str:
    return "1 large object" if count == 1 else f"{count:,} large objects"


class LargeObjects:
    def __init__(self, server: Server, source: Connection, restorer: Restorer) -> None:
        self._server = server
        self._source = source
        self._restorer = restorer
        self._target = restorer.connection
        self.access: list[str] = []
        """These statements give the copies their owners and grants."""

    def copy(self, tables: Sequence[Moved], whole: bool) -> list[Left]:
        """Unless the task copies the `whole` database, an object may belong to a row or column that it holds back."""
        with self._server.errors():
            objects = dict(run(self._source, _OBJECTS).fetchall())
        with self._restorer.server.errors():
            copied = {int(oid): text for oid, text in notes.read(self._target, self._restorer.task, _NOTE).items()}
        wanted = set(objects) if whole or not objects else objects.keys() & self._referred_to(tables)
        left = []
        if unwanted := len(objects) - len(wanted):
            why = "the task holds some data back, and no column of type oid on the target refers to them"
            left.append(Left(_counted(unwanted), why))
        for oid in copied.keys() - wanted:
            with self._restorer.transaction():
                self._unlink(oid)
                notes.remove(self._target, self._restorer.task, f"{_NOTE}{oid}")
        failures = {}
        for oid in sorted(wanted):
            if error := attempt(partial(self._copy, oid, copied.get(oid))):
                failures[oid] = error.message
            else:
                self.access += objects[oid]
        if failures:
            left.append(Left(_counted(len(failures)), next(iter(failures.values())), failed=True))
        return left

    def _referred_to(self, tables: Sequence[Moved]) -> set[int]:
        names = {moved.name for moved in tables}
        referred: set[int] = set()
        with self._restorer.server.errors():
            for schema, table, column in run(self._target, _REFERRING_COLUMNS).fetchall():
                if TableName(schema, table) in names:
                    query = f"SELECT DISTINCT {quote(column)}::bigint FROM {quote(schema, table)}"
                    referred.update(oid for (oid,) in run(self._target, query))
        return referred

    def _source_pieces(self, oid: int) -> Iterator[bytes]:
        return _pieces(self._server, self._source, oid)

    def _copy(self, oid: int, earlier_digest: str | None) -> None:
        # One that an earlier cutover has copied may have been changed on the target by the application since.
        if earlier_digest and earlier_digest == _digest(self._source_pieces(oid)):
            return
        digest = hashlib.sha256()
        offset = 0
        with self._restorer.transaction():
            if not earlier_digest and self._target.execute(_EXISTS, [oid]).rowcount:
                self._require_same(oid)
                return
            if earlier_digest:
                self._unlink(oid)
            self._target.execute("SELECT lo_create(%s::oid)", [oid])
            for piece in self._source_pieces(oid):
                self._target.execute("SELECT lo_put(%s::oid, %s, %b)", [oid, offset, piece])
                digest.update(piece)
                offset += len(piece)
            notes.write(self._target, self._restorer.task, f"{_NOTE}{oid}", digest.hexdigest())

    def _require_same(self, oid: int) -> None:
        if _digest(_pieces(self._restorer.server, self._target, oid)) != _digest(self._source_pieces(oid)):
            raise TailraceError(f"The target has another large object {oid}. Remove it there with lo_unlink.")

    def _unlink(self, oid: int) -> None:
        self._target.execute("SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = %s::oid", [oid])


def _pieces(server: Server, connection: Connection, oid: int) -> Iterator[bytes]:
    offset = 0
    while True:
        with server.errors():
            query = "SELECT lo_get(%s::oid, %s, %s)"
            ((piece,),) = connection.execute(query, [oid, offset, _PIECE_BYTES], binary=True).fetchall()
        yield piece
        offset += len(piece)
        if len(piece) < _PIECE_BYTES:
            return


def _digest(pieces: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
