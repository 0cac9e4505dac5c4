"""SQL Server's catalog, change tables and capture job, as Microsoft documents them."""

import os
import re
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import NamedTuple

import mssql_python

from tailrace.drivers import sqlserver
from tests.simulators.sources import simulator
from tests.simulators.sources.simulator import now, sizes

_LEGACY = ("text", "ntext", "image")
_COLLATION = "SQL_Latin1_General_CP1_CI_AS"
_CODE_PAGES = {_COLLATION: 1252, "Latin1_General_BIN": 1252, "Chinese_PRC_CI_AI": 936}
_ERRORS = {
    "down": (mssql_python.OperationalError, "TCP Provider: Error code 0x68"),
    "unknown database": (mssql_python.OperationalError, "Cannot open database requested by the login."),
    "denied": (mssql_python.ProgrammingError, "The SELECT permission was denied on the object."),
    "locked": (mssql_python.ProgrammingError, "The error returned was 1222: 'Lock request time out period exceeded.'"),
}


def lsn(number):
    return number.to_bytes(10)


class Moment(NamedTuple):
    """A time, datetime2 or datetimeoffset, whose seven decimals are more than Python's types hold."""

    day: str | None
    clock: str
    fraction: str
    offset: str | None

    @classmethod
    def of(cls, stored):
        found = isinstance(stored, str) and re.fullmatch(r"\x02(?:(\S{10}) )?(\S{8})(?:\.(\d+))?(?: (\S+))?", stored)
        return cls(found[1], found[2], found[3] or "", found[4]) if found else None

    def text(self, style):
        if style in (21, 121):
            parts = (self.day, f"{self.clock}.{self.fraction}".rstrip("."), self.offset)
        elif style in (20, 120):
            parts = (self.day, self.clock, self.offset)
        else:
            raise NotImplementedError(f"style {style} of CONVERT")
        return " ".join(filter(None, parts))

    def in_zone(self, offset):
        moment = datetime.fromisoformat(f"{self.day} {self.clock}{self.offset}")
        day, clock = str(moment.astimezone(datetime.strptime(offset, "%z").tzinfo))[:19].split()
        return Moment(day, clock, self.fraction, offset)

    def as_the_driver_gives(self):
        """It cuts the seventh decimal off."""
        text = f"{self.clock}.{self.fraction[:6] or 0}{self.offset or ''}"
        return datetime.fromisoformat(f"{self.day} {text}") if self.day else time.fromisoformat(text)


def _stored(value, type_):
    """The application writes these types as text, and the server pads them to the column's scale."""
    name, numbers = sizes(type_)
    if name not in ("time", "datetime2", "datetimeoffset") or not isinstance(value, str):
        return value
    moment = Moment.of("\2" + value.removeprefix("\2"))
    scale = numbers[0] if numbers else 7
    return "\2" + moment._replace(fraction=moment.fraction.ljust(scale, "0")[:scale]).text(121)


def _switch_offset(stored, offset):
    return stored and "\2" + Moment.of(stored).in_zone(offset).text(121)


def _convert(type_, value, style=0):
    name, numbers = sizes(type_)
    if isinstance(value, datetime):
        value = "\2" + value.isoformat(" ", "milliseconds")
    if moment := Moment.of(value):
        assert name.endswith("char"), f"{type_} from a time"
        value = moment.text(style)
    if name == "varbinary" and isinstance(value, str):
        value = value.encode("utf-16-le", "surrogatepass")
    if name in ("varbinary", "nvarchar", "varchar") and numbers and value is not None:
        return value[: numbers[0]]
    return value


def _as_the_driver_decodes(value):
    """It obeys a leading byte order mark, and gives empty text for what it cannot decode."""
    if moment := Moment.of(value):
        return moment.as_the_driver_gives()
    if not isinstance(value, str):
        return value
    try:
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16")
    except UnicodeError:
        return ""


class Cursor(simulator.Cursor):
    def fetchmany(self, count):
        if self.table and self.connection.setting("cut"):
            raise RuntimeError("Error fetching LOB for column 2, cType=-2, loop=3, SQLGetData return=-1")
        return [tuple(map(_as_the_driver_decodes, row)) for row in super().fetchmany(count)]


class Connection(simulator.Connection):
    dialect = "tsql"

    def __init__(self, keywords, **_):
        name = re.search(r"database=(\w+)", keywords)[1]
        super().__init__(f"{name}_secondary" if "applicationintent=ReadOnly" in keywords else name)
        for function, body in {
            "DB_NAME": lambda: name,
            "DB_ID": lambda other=None: self.setting(other) if other else 5,
            "QUOTENAME": lambda text: f"[{text}]",
            "COLLATIONPROPERTY": lambda collation, _: _CODE_PAGES.get(collation),
            "USER_NAME": lambda: "cdc",
            "SUSER_SNAME": lambda: "cdc",
            "GETDATE": now,
            "TYPE_NAME": lambda type_: type_,
            "SERVERPROPERTY": lambda _: self.setting("edition") or 3,
            "DATABASEPROPERTYEX": lambda _, what: {
                "ServiceObjective": self.setting("tier"),
                "Updateability": "READ_ONLY" if self.setting("secondary") else "READ_WRITE",
                "Collation": _COLLATION,
            }[what],
            "HAS_PERMS_BY_NAME": lambda _name, _kind, permission: self.setting("lacks") != permission,
            "CONVERT": _convert,
            "CHANGE_TRACKING_CURRENT_VERSION": lambda: self.setting("version"),
            "CHANGE_TRACKING_MIN_VALID_VERSION": lambda id_: self.value(
                'SELECT min_valid_version FROM "sys.change_tracking_tables" WHERE object_id = ?', id_
            ),
            "SWITCHOFFSET": _switch_offset,
            "fn_cdc_get_max_lsn": lambda: self.value('SELECT max(start_lsn) FROM "cdc.lsn_time_mapping"'),
            "fn_cdc_get_min_lsn": lambda instance: (
                lsn(0)
                if self.setting("gated")
                else self.value('SELECT start_lsn FROM "cdc.change_tables" WHERE capture_instance = ?', instance)
            ),
        }.items():
            self.function(function, body)

    def cursor(self):
        return Cursor(self)

    def error(self, what):
        kind, message = _ERRORS.get(what, (mssql_python.ProgrammingError, f"Invalid object or column name: {what}"))
        return kind("Error", f"[Microsoft][ODBC Driver 18 for SQL Server][SQL Server]{message}")

    def respell(self, statement):
        if re.search(r"FROM \[?cdc\b", statement) and not self.value('SELECT is_cdc_enabled FROM "sys.databases"'):
            raise self.error("cdc")
        if "sys.security_predicates" in statement and self.setting("lacks") == "VIEW DEFINITION":
            statement += " AND 0"
        statement = re.sub(r"CHANGETABLE\(CHANGES \[dbo\]\.\[(\w+)\], (\d+)\)", self._changed_keys, statement)
        statement = re.sub(r"(?s)SELECT TOP (\d+) (.*)", r"SELECT \2 LIMIT \1", statement)
        statement = re.sub(r"CONVERT\((\w+(?:\(\w+\))?),", r"CONVERT('\1',", statement).replace("sys.fn_", "fn_")
        return re.sub(r"\b((?:sys|cdc|msdb\.dbo)\.\w+)", r'"\1"', statement).replace("].[", ".")

    def _changed_keys(self, found):
        """As on the real server, a version that is too old gives fewer keys, and no error."""
        assert self.sqlite.in_transaction
        query = 'SELECT c.name FROM "sys.columns" c JOIN "sys.tables" t USING (object_id) WHERE t.name = ?'
        key = self.value(f"{query} AND column_id = 1", found[1])
        since = f"name = '{found[1]}' AND SYS_CHANGE_VERSION > {found[2]}"
        return f"(SELECT key AS [{key}], SYS_CHANGE_VERSION FROM tracked WHERE {since})"

    def call(self, statement, _):
        if level := re.fullmatch("SET TRANSACTION ISOLATION LEVEL (.*)", statement):
            assert level[1] != "SNAPSHOT" or self.value('SELECT snapshot_isolation_state FROM "sys.databases"')
            return True
        if statement in ("BEGIN TRANSACTION", "COMMIT TRANSACTION"):
            self.execute(statement)
            return True
        if tracked := re.fullmatch(r"ALTER TABLE \[dbo\]\.\[(\w+)\] ENABLE CHANGE_TRACKING;", statement):
            with self.atomically():
                enable_tracking(self, tracked[1])
            return True
        if not statement.startswith(("EXEC", "SET LOCK_TIMEOUT", "SET DEADLOCK_PRIORITY")):
            return False
        simulator.parse(statement, self.dialect)
        if self.setting("rdsadmin") and statement.startswith("EXEC sys.sp_cdc_enable_db"):
            raise self.error("denied")
        if self.setting("rdsadmin") and statement.startswith("EXEC msdb.dbo.rds_cdc_enable_db N'shop"):
            enable_db(self)
        if procedure := re.match(r"EXEC sys\.sp_cdc_(\w+)", statement):
            arguments = dict(re.findall(r"@(\w+) = N?'?((?<=')[^']*|\w+)", statement))
            with self.atomically():
                {"enable_db": enable_db, "enable_table": enable_table, "disable_table": disable_table}[procedure[1]](
                    self, **arguments
                )
        return True


def enable_db(store):
    store.execute('UPDATE "sys.databases" SET is_cdc_enabled = 1')


def enable_table(store, source_schema, source_name, role_name, capture_instance, supports_net_changes="0"):
    if store.value("SELECT count(*) FROM locks WHERE name = ?", source_name):
        raise store.error("locked")
    table = store.value('SELECT object_id FROM "sys.tables" WHERE name = ?', source_name)
    assert store.value('SELECT count(*) FROM "cdc.change_tables" WHERE source_object_id = ?', table) < 2
    number = store.tick()
    columns = store.rows('SELECT column_id, name FROM "sys.columns" WHERE object_id = ? ORDER BY column_id', table)
    store.put("cdc.change_tables", number, table, capture_instance, now(), lsn(number))
    for ordinal, (column_id, name) in enumerate(columns, 1):
        store.put("cdc.captured_columns", number, column_id, name, ordinal)
    ours = "__$start_lsn, __$seqval, __$operation, __$update_mask, __$command_id"
    store.execute(f"CREATE TABLE [cdc.{capture_instance}_CT] ({ours}, {', '.join(f'[{n}]' for _, n in columns)})")


def enable_tracking(store, table):
    if store.value("SELECT count(*) FROM locks WHERE name = ?", table):
        raise store.error("locked")
    ((id_,),) = store.rows('UPDATE "sys.tables" SET modify_date = ? WHERE name = ? RETURNING object_id', now(), table)
    store.put("sys.change_tracking_tables", id_, *[store.setting("version")] * 2)


def disable_table(store, source_schema, source_name, capture_instance):
    store.execute('DELETE FROM "cdc.change_tables" WHERE capture_instance = ?', [capture_instance])
    store.execute(f"DROP TABLE [cdc.{capture_instance}_CT]")


class Transaction(simulator.Transaction):
    def change(self, table, row_id, old, new):
        types = [type_ for type_, _ in self.database.columns[table].values()]
        super().change(table, row_id, old, new and tuple(map(_stored, new, types)))

    def truncate(self, table):
        """Tracking begins again, at the present version. Microsoft does not promise that it takes a new one."""
        with self.database.writing() as store:
            store.execute(f'DELETE FROM "dbo.{table}"')
            store.execute("DELETE FROM tracked WHERE name = ?", [table])
            again = (
                'UPDATE "sys.change_tracking_tables" SET begin_version = ?, min_valid_version = ? WHERE object_id = ?'
            )
            store.execute(again, [*[store.setting("version")] * 2, self.database.ids[table]])
            self.database.rows[table] = {}

    def _track(self, store):
        tracked = {id_ for (id_,) in store.rows('SELECT object_id FROM "sys.change_tracking_tables"')}
        changes = [change for change in self.changes if self.database.ids[change[0]] in tracked]
        if changes:
            ((version,),) = store.rows("UPDATE settings SET value = value + 1 WHERE name = 'version' RETURNING value")
            for table, _, *images in changes:
                for row in filter(None, images):
                    store.execute("REPLACE INTO tracked VALUES (?, ?, ?)", [table, row[0], version])

    def end(self, store, committed):
        if committed:
            self._track(store)
        number, logged = store.tick(), []
        for command, (table, _, old, new) in enumerate(self.changes if committed else ()):
            columns = self.database.columns[table]
            query = 'SELECT object_id, capture_instance FROM "cdc.change_tables" WHERE source_object_id = ?'
            for instance, name in store.rows(query, self.database.ids[table]):
                captured = store.rows('SELECT column_id FROM "cdc.captured_columns" WHERE object_id = ?', instance)
                places = {id_: (at, type_) for at, (type_, id_) in enumerate(columns.values())}
                for operation, mask, values in _images([places.get(id_) for (id_,) in captured], old, new):
                    # The place in the log falls, so that only the command id gives the order.
                    sequence = lsn(10**9 - command)
                    logged.append((f"cdc.{name}_CT", lsn(number), sequence, operation, mask, command, *values))
        self.database.log.append((number, now(), logged))
        return number


def _images(places, old, new):
    def values(row, omitted):
        return [row[place[0]] if place and not (omitted(*place) or " AS " in place[1]) else None for place in places]

    def mask(changed):
        return sum(1 << bit for bit, place in enumerate(places) if changed(place)).to_bytes((len(places) + 7) // 8)

    if old and new and old[0] == new[0]:
        changed = mask(lambda place: place and old[place[0]] != new[place[0]])
        yield 3, changed, values(old, lambda at, type_: type_ in _LEGACY or ("max" in type_ and old[at] == new[at]))
        yield 4, changed, values(new, lambda *_: False)
        return
    if old:
        yield 1, mask(lambda _: True), values(old, lambda _, type_: type_ in _LEGACY)
    if new:
        yield 2, mask(lambda _: True), values(new, lambda *_: False)


class SqlServer(simulator.Database):
    scheme, schema, transaction = "sqlserver", "dbo", Transaction
    fold = staticmethod(str)
    views = {  # noqa: RUF012
        "sys.databases": "name, is_cdc_enabled, service_broker_guid, database_id, snapshot_isolation_state, "
        "create_date",
        "sys.database_recovery_status": "database_id, recovery_fork_guid",
        "sys.change_tracking_databases": "database_id",
        "sys.change_tracking_tables": "object_id PRIMARY KEY, begin_version, min_valid_version",
        "sys.computed_columns": "object_id, name, definition, is_persisted",
        "tracked": "name, key, SYS_CHANGE_VERSION, PRIMARY KEY (name, key)",
        "sys.schemas": "schema_id, name",
        "sys.tables": "object_id PRIMARY KEY, schema_id, name, is_ms_shipped, modify_date",
        "sys.partitions": "object_id PRIMARY KEY, index_id, rows, partition_id, hobt_id",
        "sys.allocation_units": "allocation_unit_id PRIMARY KEY, container_id, type",
        "sys.columns": "object_id, column_id, name, system_type_id, user_type_id, max_length, precision, scale, "
        "is_nullable, is_computed, is_column_set, is_masked, collation_name",
        "sys.indexes": "object_id PRIMARY KEY, index_id, is_primary_key, is_unique, has_filter, is_disabled",
        "sys.index_columns": "object_id PRIMARY KEY, index_id, column_id, key_ordinal",
        "sys.security_policies": "object_id, is_enabled",
        "sys.security_predicates": "object_id, target_object_id, predicate_type",
        "sys.dm_cdc_log_scan_sessions": "session_id INTEGER PRIMARY KEY, start_time, end_time, tran_count, "
        "empty_scan_count, error_count, scan_phase",
        "sys.dm_cdc_errors": "entry_time, error_message",
        "cdc.change_tables": "object_id, source_object_id, capture_instance UNIQUE, create_date, start_lsn",
        "cdc.captured_columns": "object_id, column_id, column_name, column_ordinal",
        "cdc.lsn_time_mapping": "start_lsn PRIMARY KEY, tran_end_time, tran_id",
        "cdc.ddl_history": "source_object_id, ddl_command, ddl_lsn",
        "cdc.cdc_jobs": "job_type, retention, pollinginterval",
        "msdb.dbo.cdc_jobs": "database_id, job_type, retention, pollinginterval",
    }

    def __init__(self):
        super().__init__()
        self.log, self.scanned = [], 0
        self.commits_a_scan = 500
        self.store.put("sys.databases", self.name, 0, "6F9619FF-8B86-D011-B42D-00C04FC964FF", 5, 0, "2030-01-01")
        self.store.put("sys.database_recovery_status", 5, "first")
        self.store.put("sys.schemas", 1, "dbo")
        self.store.put("cdc.cdc_jobs", "cleanup", 4320, 0)
        self.store.put("msdb.dbo.cdc_jobs", 5, "cleanup", 4320, 0)
        self.start()

    def describe(self, store, table):
        id_ = self.ids[table]
        store.execute('REPLACE INTO "sys.tables" VALUES (?, 1, ?, 0, ?)', [id_, table, now()])
        store.execute('INSERT OR IGNORE INTO "sys.partitions" VALUES (?, 1, NULL, ?, ?)', [id_, id_ << 16, id_ << 16])
        store.execute('INSERT OR IGNORE INTO "sys.allocation_units" VALUES (?, ?, 1)', [id_ << 24, id_ << 16])
        for view in ("columns", "computed_columns"):
            store.execute(f'DELETE FROM "sys.{view}" WHERE object_id = ?', [id_])
        for column, (type_, number) in self.columns[table].items():
            name, numbers = sizes(type_.partition(" AS ")[0])
            if computed := re.fullmatch(r".* AS (.*?)( PERSISTED)?", type_):
                store.put("sys.computed_columns", id_, column, computed[1], bool(computed[2]))
            length = -1 if "max" in type_ else (numbers or [0])[0] * (2 if name[0] == "n" else 1)
            nullable = number > 1 and column not in self.required
            facts = (length, (numbers or [0])[0], (numbers or [0])[-1], nullable, bool(computed), 0)
            store.put("sys.columns", id_, number, column, name, name, *facts, 0, _COLLATION if "char" in name else None)
        if self.keys[table]:
            store.execute('REPLACE INTO "sys.indexes" VALUES (?, 1, 1, 1, 0, 0)', [id_])
            store.execute('REPLACE INTO "sys.index_columns" VALUES (?, 1, 1, 1)', [id_])

    def unlist(self, store, table):
        id_ = self.ids[table]
        query = 'SELECT capture_instance FROM "cdc.change_tables" WHERE source_object_id = ?'
        for (instance,) in store.rows(query, id_):
            disable_table(store, "dbo", table, instance)
        for view in ("tables", "columns", "partitions", "indexes", "index_columns"):
            store.execute(f'DELETE FROM "sys.{view}" WHERE object_id = ?', [id_])

    def work(self, store):
        """One scan of the capture job."""
        began, taken, self.log = now(), self.log[: self.commits_a_scan], self.log[self.commits_a_scan :]
        relations = {name for (name,) in store.rows("SELECT name FROM sqlite_master")} if taken else ()
        for number, moment, logged in taken:
            self.scanned = number
            store.put("cdc.lsn_time_mapping", lsn(number), moment, number)
            for row in (row for row in logged if row[0] in relations):
                store.put(*row)
        if not self.log and (latest := store.value("SELECT number FROM clock")) > self.scanned:
            self.scanned = latest
            store.put("cdc.lsn_time_mapping", lsn(latest), now(), 0)
        scans = '"sys.dm_cdc_log_scan_sessions"'
        last = f"session_id = (SELECT max(session_id) FROM {scans})"
        folded = f"UPDATE {scans} SET end_time = ?, empty_scan_count = empty_scan_count + 1 WHERE tran_count = 0 AND "
        if taken or not store.execute(folded + last, [now()]).rowcount:
            store.put("sys.dm_cdc_log_scan_sessions", None, began, now(), len(taken), int(not taken), 0, "Done")

    def enable(self):
        with self.writing() as store:
            enable_db(store)

    def _secondary(self):
        return simulator.Store(Path(os.environ[simulator.FOLDER]) / f"{self.name}_secondary.db")

    def replicate(self):
        """Brings the Always On secondary up to now. It stays there until the next call."""
        secondary = self._secondary()
        with self.lock, closing(secondary.sqlite):
            self.store.sqlite.backup(secondary.sqlite)
            secondary.execute("REPLACE INTO settings VALUES ('secondary', 1)")
            secondary.execute('DELETE FROM "sys.dm_cdc_log_scan_sessions"')

    def on_secondary(self, statement, *parameters):
        secondary = self._secondary()
        with closing(secondary.sqlite):
            secondary.rows(statement, *parameters)

    def fork(self):
        """What a RESTORE leaves in the catalog, once later commits have used the lost LSNs and versions again."""
        self.sql('UPDATE "sys.database_recovery_status" SET recovery_fork_guid = ?', f"fork {next(self.numbers)}")

    def allow_tracking(self):
        with self.writing() as store:
            store.put("sys.change_tracking_databases", 5)
            store.execute('UPDATE "sys.databases" SET snapshot_isolation_state = 1')
            self.set("version", 0)

    def clean_up_tracking(self):
        with self.writing() as store:
            store.execute("DELETE FROM tracked")
            store.execute('UPDATE "sys.change_tracking_tables" SET min_valid_version = ?', [store.setting("version")])

    def capture(self, table, instance):
        """As a DBA would."""
        with self.writing() as store:
            enable_db(store)
            enable_table(store, "dbo", table, None, instance)

    def switch(self, source, target):
        """ALTER TABLE source SWITCH TO target. Neither the change tables nor cdc.ddl_history show it."""
        assert not self.rows[target]
        with self.writing() as store:
            store.execute(f'INSERT INTO "dbo.{target}" SELECT * FROM "dbo.{source}"')
            store.execute(f'DELETE FROM "dbo.{source}"')
            self.rows[target] = self.rows[source]
            self.rows[source] = {}
            ids = (self.ids[source], self.ids[target])
            partitions = store.rows('DELETE FROM "sys.partitions" WHERE object_id IN (?, ?) RETURNING *', *ids)
            for owner, *facts in partitions:
                store.put("sys.partitions", ids[1 - ids.index(owner)], *facts)
            store.execute('UPDATE "sys.tables" SET modify_date = ? WHERE object_id IN (?, ?)', [now(), *ids])

    def lose_log(self, only="%"):
        with self.writing() as store:
            self.work(store)
            low = lsn(store.tick())
            query = 'UPDATE "cdc.change_tables" SET start_lsn = ? WHERE capture_instance LIKE ? RETURNING *'
            for _, _, instance, *_ in store.rows(query, low, only):
                store.execute(f"DELETE FROM [cdc.{instance}_CT]")

    def footprint(self):
        return self.sql('SELECT capture_instance FROM "cdc.change_tables"')


def install(patch=setattr):
    patch(sqlserver, "_UnpooledConnection", Connection)
