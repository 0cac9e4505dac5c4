"""Plays the application on a real server, in place of a simulator. The database must be one to throw away."""

from contextlib import ExitStack, closing, contextmanager
from importlib import import_module

from tailrace.model.errors import TailraceError

_TABLES = ("items", "others", "bag", "samples")


class RealTransaction:
    def __init__(self, database, cursor):
        self.database, self.cursor = database, cursor

    def _run(self, statement, *parameters):
        marks = (f":{at}" if self.database.scheme == "oracle" else "?" for at in range(1, len(parameters) + 1))
        self.cursor.execute(statement.format(*marks), parameters)

    def insert(self, table, rows):
        for row in rows:
            self._run(f"INSERT INTO {table} VALUES ({', '.join(['{}'] * len(row))})", *row)

    def update(self, table, id_, to):
        self._run(f"UPDATE {table} SET id = {{}}, body = {{}} WHERE id = {{}}", *to, id_)

    def delete(self, table, id_):
        self._run(f"DELETE FROM {table} WHERE id = {{}}", id_)

    def truncate(self, table):
        self._run(f"TRUNCATE TABLE {table}")


class RealDatabase(ExitStack):
    def __init__(self, url):
        super().__init__()
        self.url, self.scheme = url, url.partition(":")[0]
        self.server = self.enter_context(closing(import_module(f"tailrace.drivers.{self.scheme}").Server(url, "test")))

    def create(self, table, columns, keyed=True):
        assert table.lower() in _TABLES
        listed = [f"{name} {type_}" for name, type_ in columns.items()]
        self.server.run(f"CREATE TABLE {table} ({listed[0]} NOT NULL {'PRIMARY KEY' * keyed}, {', '.join(listed[1:])})")
        self.callback(self.server.run, f"DROP TABLE {table}")
        if self.scheme == "db2":
            self._register(table)

    def _register(self, table):
        """What asnclp's CREATE REGISTRATION does."""
        run, schema = self.server.run, self.server.value("SELECT CURRENT_SCHEMA FROM SYSIBM.SYSDUMMY1").strip()
        query = "SELECT COLNAME FROM SYSCAT.COLUMNS WHERE TABSCHEMA = ? AND TABNAME = ? ORDER BY COLNO"
        images = ", ".join(f"t.{name}, t.{name} AS X{name}" for (name,) in self.server.rows(query, [schema, table]))
        ours = "IBMSNAP_COMMITSEQ, IBMSNAP_COMMITSEQ AS IBMSNAP_INTENTSEQ, 'I' AS IBMSNAP_OPERATION"
        run(f"ALTER TABLE {table} DATA CAPTURE CHANGES")
        joined = f"ASN.IBMSNAP_UOW LEFT JOIN {table} t ON 1 = 1"
        run(f"CREATE TABLE ASN.CD{table} AS (SELECT {ours}, {images} FROM {joined}) WITH NO DATA")
        self.callback(run, f"DROP TABLE ASN.CD{table}")
        run(
            "INSERT INTO ASN.IBMSNAP_REGISTER (SOURCE_OWNER, SOURCE_TABLE, SOURCE_VIEW_QUAL, GLOBAL_RECORD, "
            "SOURCE_STRUCTURE, SOURCE_CONDENSED, SOURCE_COMPLETE, CD_OWNER, CD_TABLE, PHYS_CHANGE_OWNER, "
            "PHYS_CHANGE_TABLE, DISABLE_REFRESH, BEFORE_IMG_PREFIX, CONFLICT_LEVEL, CHG_UPD_TO_DEL_INS, CHGONLY, "
            "RECAPTURE, OPTION_FLAGS, STOP_ON_ERROR, STATE) VALUES "
            "(?, ?, 0, 'N', 1, 'Y', 'Y', 'ASN', ?, 'ASN', ?, 0, 'X', '0', 'N', 'N', 'Y', 'NNNN', 'N', 'I')",
            [schema, table, f"CD{table}", f"CD{table}"],
        )
        for control in ("REGISTER", "PRUNCNTL"):
            self.callback(run, f"DELETE FROM ASN.IBMSNAP_{control} WHERE SOURCE_TABLE = ?", [table])

    def drop_column(self, table, name):
        self.server.run(f"ALTER TABLE {table} DROP COLUMN {name}")
        if self.scheme == "db2":
            self.server.run(f"CALL SYSPROC.ADMIN_CMD('REORG TABLE {table}')")

    @contextmanager
    def begin(self):
        with closing(self.server.connect()) as connection:
            if self.scheme == "db2":
                connection.set_autocommit(False)
            else:
                connection.autocommit = False
            try:
                yield RealTransaction(self, connection.cursor())
            except BaseException:
                connection.rollback()
                raise
            connection.commit()

    def footprint(self):
        query = {"sqlserver": "capture_instance FROM cdc.change_tables", "db2": "MAP_ID FROM ASN.IBMSNAP_PRUNCNTL"}
        try:
            return self.server.rows(f"SELECT {query.get(self.scheme, 'TABLE_NAME FROM USER_TABLES')} ORDER BY 1")
        except TailraceError:  # Change data capture is not on yet.
            return []
