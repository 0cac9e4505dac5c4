"""What the server says about its binlog: its files, its end, and whether it still holds a place."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from tailrace.drivers.mysql.connection import Connection, Server
from tailrace.model.errors import Gap, TailraceError
from tailrace.sources.mysql.dump import Dump
from tailrace.sources.mysql.events import Type
from tailrace.sources.mysql.gtids import MariaDBGtids, MySQLGtids, read_gtids
from tailrace.sources.mysql.place import Place, file_number, number_in_file

_FIRST_OFFSET = 4


class Binlog:
    def __init__(self, server: Server, connection: Connection) -> None:
        self._server = server
        self.connection = connection
        self.engine = connection.engine

    def _value(self, expression: str) -> Any:
        return self.connection.run(f"SELECT {expression}")[0][0]

    @property
    def server_id(self) -> str:
        return str(self._value("@@global.server_id" if self.engine == "mariadb" else "@@global.server_uuid"))

    def status(self) -> tuple[Any, ...]:
        """The file and offset at which it ends, then the databases that are logged and those that are not."""
        renamed = self.engine == "mysql" and self.connection.version >= (8, 2)
        for row in self.connection.run("SHOW BINARY LOG STATUS" if renamed else "SHOW MASTER STATUS"):
            return row
        raise TailraceError("The source keeps no binlog.", "Set log_bin in its option file, and restart it.")

    def files(self) -> dict[str, int]:
        """With their sizes, oldest first."""
        return {name: size for name, size, *_ in self.connection.run("SHOW BINARY LOGS")}

    def committed(self) -> str | None:
        """None where GTIDs are off."""
        if self.engine == "mariadb":
            return str(self._value("@@global.gtid_binlog_pos"))
        ((mode, executed),) = self.connection.run("SELECT @@global.gtid_mode, @@global.gtid_executed")
        return str(MySQLGtids(executed)) if mode == "ON" else None

    def committing(self) -> str:
        """MySQL's transactions that may be in the log, and do not yet count as committed."""
        return "" if self.engine == "mariadb" else str(self._value("@@global.gtid_owned"))

    def _purged(self) -> str:
        return "" if self.engine == "mariadb" else str(self._value("@@global.gtid_purged"))

    def start_of(self, file: str) -> Place:
        created = 0
        listed = None
        with closing(Dump(self._server, file, _FIRST_OFFSET)) as dump:
            while listed is None:
                for seconds, kind, *_, body in dump.gather(0, 1):
                    if kind == Type.FORMAT:
                        created = seconds
                    elif kind in (Type.PREVIOUS_GTIDS, Type.MARIADB_GTID_LIST):
                        listed = (MariaDBGtids if self.engine == "mariadb" else MySQLGtids).listed(body)
                        break
        # Transactions that came with a restored backup are in no file's list.
        gtids = None if self.committed() is None else str(read_gtids(self.engine, f"{listed},{self._purged()}"))
        return Place(self.engine, self.server_id, file, _FIRST_OFFSET, created, gtids)

    def place(self, file: str, offset: int, gtids: str | None) -> Place:
        return replace(self.start_of(file), offset=offset, gtids=gtids)

    def head(self) -> Place:
        file, offset, *_ = self.status()
        return self.place(file, offset, self.committed())

    def head_number(self) -> int:
        """The number of `head`, which is cheaper to learn."""
        file, offset, *_ = self.status()
        gtids = self.committed()
        return number_in_file(file, offset) if gtids is None else read_gtids(self.engine, gtids).count

    def collations(self) -> dict[int, str]:
        """The character set of each collation's number."""
        shared_names = self.engine == "mariadb" and self.connection.version >= (10, 10)
        view = "collation_character_set_applicability" if shared_names else "collations"
        return dict(self.connection.run(f"SELECT id, character_set_name FROM information_schema.{view}"))

    def require(self, place: Place, thoroughly: bool) -> None:
        """Raises `Gap` unless this is the log that `place` is in, or its continuation on another server."""
        if reason := self._discontinuity(place, thoroughly):
            raise Gap(f"There is a gap in the source's binlog after {place}: {reason}.")

    def try_reading(self, place: Place) -> None:
        """Like `require`, and asks the server too: only it can tell whose transactions MariaDB's numbers count."""
        self.require(place, thoroughly=True)
        Dump(self._server, place.file, place.offset, place.gtids).close()

    def _discontinuity(self, place: Place, thoroughly: bool) -> str:
        # In this order, so that a transaction that commits meanwhile is in one or the other.
        committing = self.committing()
        committed = self.committed()
        files = self.files()
        if place.engine != self.engine:
            return "the source is now another server"
        if (place.gtids is None) != (committed is None):
            return "gtid_mode has changed"
        if place.gtids is not None and not read_gtids(self.engine, f"{committed},{committing}").covers(place.gtids):
            return (
                f"the server has only {committed or 'an empty log'}, so it is another one, or is behind, or was reset"
            )
        same_server = place.server == self.server_id
        purged = place.gtids is not None and not read_gtids(self.engine, place.gtids).covers(self._purged())
        # While the stream is open, a file may be purged that the server has already sent.
        if purged and (thoroughly or place.file in files):
            return "later transactions were purged, or were never logged here"
        if not same_server:
            return "" if place.gtids else "the source is now another server, and only GTIDs carry over"
        if place.file in files:
            if thoroughly and (files[place.file] < place.offset or self.start_of(place.file).created != place.created):
                return f"{place.file} is not the file it was, so the log was reset, or the server is another one"
        elif file_number(list(files)[-1]) <= file_number(place.file):
            return f"the log now ends in {list(files)[-1]}, so it was reset"
        elif place.gtids is None and thoroughly:
            return f"{place.file} was purged"
        return ""
