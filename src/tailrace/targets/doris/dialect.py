"""Apache Doris and VeloDB as a target."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from pymysql.cursors import DictCursor, SSCursor

from tailrace.drivers.error_codes import without_names
from tailrace.drivers.mysql import connection as mysql
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TableError, TailraceError, Transient
from tailrace.model.schema import BOOL, TEXT, Kind, TableName, Type
from tailrace.targets.doris import doubles
from tailrace.targets.doris.stream_load import StreamLoad
from tailrace.targets.relational.catalog import StoredColumn
from tailrace.targets.relational.checks import RENAME_FIX
from tailrace.targets.relational.control_rows import STATUS
from tailrace.targets.warehouse.address import Address
from tailrace.targets.warehouse.claims import CLAIMS
from tailrace.targets.warehouse.connection import Connection, DriverConnection
from tailrace.targets.warehouse.dialect import Layout, Upsert, Warehouse, one_of
from tailrace.targets.warehouse.stages import cells
from tailrace.targets.warehouse.target import WarehouseTarget
from tailrace.targets.warehouse.types import DATE, DECIMAL, TIMESTAMP, USUAL, Types

_EXAMPLE = "doris://user:password@frontend:9030/database"
_DELETE_SIGN = "__DORIS_DELETE_SIGN__"
_SEQUENCE = "__DORIS_SEQUENCE_COL__"
_SETTINGS = {
    "time_zone": "'+00:00'",
    "max_execution_time": "86400000",
    "insert_timeout": "86400",
    "enable_insert_strict": "true",
    "insert_visible_timeout_ms": "600000",
    "enable_strong_consistency_read": "true",
    "enable_unique_key_partial_update": "false",
    "group_commit": "'off_mode'",
}
_PARTIAL = "/* partial update */ "
"""Only a session can ask for a partial update, so this marks the statement, which may be run from a journal."""
# Doris gives nearly every error the same number.
_PASSING_CODES = re.compile(r"\[(TIMEOUT|\w*RPC_ERROR|TOO_MANY_\w+)\]|MEM_(LIMIT_EXCEEDED|ALLOC_FAILED)")
_PASSING_WORDS = re.compile(
    r"(?i)\b(time ?out|not alive|no (available|queryable|alive)|rpc|(timeout|rpc)exception|too many|try again"
    r"|not NORMAL|number of available backends|find enough backend|catalog is not ready|running txns on db)\b"
)
_SEQUENCES = {STATUS: {"function_column.sequence_col": "epoch"}, CLAIMS.name: {}}
"""An update of the status row that was made under an earlier owner loses, whenever it arrives. The last claim wins."""


def create_target(endpoint: Endpoint) -> WarehouseTarget:
    return WarehouseTarget(endpoint, Doris(endpoint))


class _Server(mysql.Server):
    def __init__(self, url: str, login: Address) -> None:
        super().__init__(url, "Doris target")
        self._address = login
        self._settings = _SETTINGS


class _Connection(DriverConnection):
    def cursor(self) -> Any:
        return self.driver.cursor(SSCursor)

    def run(self, statement: str) -> int:
        if statement.startswith(("CREATE", "ALTER")) and not statement.isascii():
            # It is not always on, because in some releases it forbids spaces in names.
            super().run("SET enable_unicode_name_support = true")
            super().run(statement)
            return super().run("SET enable_unicode_name_support = DEFAULT")
        if not statement.startswith(_PARTIAL):
            return super().run(statement)
        # Before version 3.1, a strict partial update refuses new keys. After an error this connection is closed.
        super().run("SET enable_unique_key_partial_update = true, enable_insert_strict = false")
        changed = super().run(statement.removeprefix(_PARTIAL))
        super().run("SET enable_unique_key_partial_update = false, enable_insert_strict = true")
        return changed

    def changed(self, cursor: Any) -> int:
        # The next cycle must see what this one wrote.
        load = re.search(rb"status'?:\s*'?(\w+)", cursor._result.message or b"")
        if load and load[1] == b"COMMITTED":
            raise Transient("Doris has committed a write, but does not show it yet.")
        if load and cursor.warning_count:
            raise TableError(f"Doris left out {cursor.warning_count} rows, for example for want of a partition.")
        return super().changed(cursor)


class Doris(Warehouse):
    title = "Doris"
    types = Types(
        {
            **USUAL,
            Kind.TIMESTAMP: "DATETIME(6)",
            Kind.TIMESTAMPTZ: "DATETIME(6)",
        },
        longest=1 << 20,
        others={
            "TINYINT(1)": BOOL,
            "SMALLINT": Type(Kind.INT, 16),
            "INT": Type(Kind.INT, 32),
            "DECIMALV3": DECIMAL,
            "VARCHAR": TEXT,
            "TEXT": TEXT,
            "DATEV2": DATE,
            **dict.fromkeys(("DATETIME", "DATETIMEV2"), replace(TIMESTAMP, precision=0)),
        },
        lengths_in_bytes=True,
        finite=True,
    )
    transactional = False
    stores_by_key = True
    locks_rows = False
    window = 10.0
    heartbeat = 60.0
    longest_key = 65533
    name_bytes = 64
    bad_in_table = r"[^\w-]"
    bad_in_column = r"[\x00-\x1f`\\]|(?i:^__DORIS_)"
    type_columns = "COLUMN_TYPE"
    collation_column = "NULL"

    def __init__(self, endpoint: Endpoint) -> None:
        address = Address(endpoint.url, _EXAMPLE, range(2), ("ssl_mode", "ssl_ca", "ssl_cert", "ssl_key"))
        super().__init__(address.part(0))
        self._options = endpoint.options
        split = urlsplit(endpoint.url)
        netloc = split.netloc if address.port else f"{split.netloc}:9030"
        self._server = _Server(split._replace(netloc=netloc, path="/information_schema").geturl(), address)
        host = f"[{address.host}]" if ":" in address.host else address.host
        self._bulk = StreamLoad(self._options.http or f"http://{host}:8030", address, self._backends)

    def connect(self) -> Connection:
        return _Connection(self._server.connect(), self._errors)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with self._server.errors():
                yield
        except TailraceError as error:
            if type(error) is not TailraceError:
                raise
            passing = _PASSING_CODES.search(error.message) or _PASSING_WORDS.search(without_names(error.message))
            raise (Transient if passing else TableError)(error.message) from error

    def close(self) -> None:
        self._server.interrupt()
        self._bulk.close()
        super().close()

    def _backends(self) -> list[str]:
        try:
            with self.borrow() as connection, self._errors():
                assert isinstance(connection, _Connection)
                cursor = connection.driver.cursor(DictCursor)
                cursor.execute("SHOW BACKENDS")
                listed = [row["Host"] for row in cursor.fetchall()]
        except TableError:
            listed = []  # Only an administrator may ask.
        return [*listed, *self._options.backends]

    def upload(self, stage: TableName, file: Path) -> None:
        self._bulk.send(self.place(stage), file)

    def for_file(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Doris garbles a Parquet time before 1970 that has a fraction, and may round a double. It reads text well."""
        is_misread = pa.types.is_timestamp(column.type) or pa.types.is_floating(column.type)
        return column.cast(pa.string()) if is_misread else column

    def select(self, query: str, types: Sequence[Type]) -> Iterator[pa.Table]:
        if any(type_.kind is Kind.FLOAT for type_ in types):
            pairs = zip(cells(len(types), "q"), types, strict=True)
            values = [doubles.selected(cell) if type_.kind is Kind.FLOAT else cell for cell, type_ in pairs]
            query = f"SELECT {', '.join(values)} FROM ({query}) q"
        return super().select(query, types)

    def array(self, values: Sequence[Any], type_: Type) -> pa.Array:
        return super().array(list(map(doubles.read, values)) if type_.kind is Kind.FLOAT else values, type_)

    def table_problems(self, names: Sequence[TableName]) -> list[Problem]:
        problems = []
        for name in names:
            for part in self.place(name):
                if not part[:1].isalpha():
                    message = f"{name}: most releases of Doris refuse the name {part}, as it starts with no letter."
                    problems.append(Problem(message, RENAME_FIX, table=str(name), warning=True))
        return problems

    def column_doubt(self, name: str) -> str | None:
        if found := re.search(r"[()]|^mva?_", name):
            return f"some releases of Doris do not allow {found[0]!r} in the name {name}."
        return None

    def catalog(self, schema: str) -> str:
        return "information_schema.columns"

    def has_schema(self, spelled: str) -> bool:
        return self.any(f"SELECT SCHEMA_NAME FROM information_schema.schemata WHERE SCHEMA_NAME = {self.text(spelled)}")

    def named(self, column: str, spelled: Sequence[str]) -> str:
        return one_of(column, list(map(self.text, spelled)))

    def _names_from(self, schema: str, start: str) -> list[str]:
        query = f"SELECT TABLE_NAME FROM information_schema.tables WHERE TABLE_SCHEMA = {self.text(schema)}"
        return [name for (name,) in self.query(query) if name.startswith(start)]

    def _list_tables(self, schema: str, spelled: Sequence[str]) -> dict[str, dict[str, StoredColumn]]:
        """Asks for one table at a time, by its exact name.

        Otherwise Doris describes every table of the cluster, and mixes up their columns if one is dropped meanwhile.
        """
        present = self._names_from(schema, "")
        # A cluster may keep its tables' names in lower case.
        by_case = {self.caseless(name): name for name in present}
        tables: dict[str, dict[str, StoredColumn]] = {}
        for wanted in spelled:
            name = wanted if wanted in present else by_case.get(self.caseless(wanted))
            if name:
                tables |= super()._list_tables(schema, [name])
        return tables

    def key_fault(self, name: TableName, key: Sequence[str]) -> str | None:
        definition = self.query(f"SHOW CREATE TABLE {self.table(name)}")[0][1]
        found = re.search(r"\bUNIQUE KEY ?\(((?:`[^`]*`,? ?)+)\)", definition)
        if not found or set(re.findall("`([^`]*)`", found[1].lower())) != set(map(self.caseless, key)):
            return f"does not have UNIQUE KEY({', '.join(key)})"
        if not re.search(r'(?i)"function_column.sequence_type" ?= ?"bigint"', definition):
            return 'does not have the property "function_column.sequence_type" = "bigint"'
        # Doris would take a partial update for a whole one, and so erase the user's columns.
        if not re.search(r'"enable_unique_key_merge_on_write" ?= ?"true"', definition):
            return 'does not have the property "enable_unique_key_merge_on_write" = "true"'
        return "has cluster keys" if re.search(r"(?m)^(CLUSTER|ORDER) BY ?\(", definition) else None

    def quote(self, spelled: str) -> str:
        return mysql.quote(spelled)

    def same(self, left: str, right: str, type_: Type) -> str:
        return f"{left} <=> {right}"

    def upsert(self, rows: Upsert) -> str:
        """The sequence makes a statement of an earlier cycle lose, whenever it arrives."""
        values = {**rows.values, _DELETE_SIGN: "1 - s.op", _SEQUENCE: str(rows.sequence)}
        statement = super().insert(rows.relation, values, f"({rows.source}) s")
        return _PARTIAL + statement if rows.partial else statement

    def insert(self, relation: str, values: Mapping[str, str], rest: str) -> str:
        return super().insert(relation, {**values, _SEQUENCE: "0"}, rest)

    def create_schema(self, spelled: str) -> str:
        return f"CREATE DATABASE IF NOT EXISTS {self.quote(spelled)}"

    def _create(self, name: TableName, definitions: str, model: str, properties: Mapping[str, object]) -> str:
        pairs = (
            f"{self.text(key)} = {self.text(str(value))}"
            for key, value in {**self._options.properties, **properties}.items()
        )
        return f"CREATE TABLE IF NOT EXISTS {self.table(name)} ({definitions}) {model} PROPERTIES ({', '.join(pairs)})"

    def create_table(self, name: TableName, layout: Layout) -> str:
        columns = layout.columns
        key = layout.key
        # The key comes first, and cannot be a STRING.
        short = f"VARCHAR({self.longest_key})"
        definitions = [
            f"{self.quote(n)} {short}" if columns[n].kind is Kind.TEXT else self.definition(n, columns[n]) for n in key
        ]
        definitions += [self.definition(n, type_) for n, type_ in columns.items() if n not in key]
        properties = {"enable_unique_key_merge_on_write": "true", "light_schema_change": "true"}
        properties |= _SEQUENCES.get(name.name, {"function_column.sequence_type": "bigint"})
        names = ", ".join(map(self.quote, key))
        model = f"UNIQUE KEY ({names}) DISTRIBUTED BY HASH ({names}) BUCKETS AUTO"
        return self._create(name, ", ".join(definitions), model, properties)

    def create_stage(self, name: TableName, columns: Mapping[str, Type]) -> str:
        model = "DUPLICATE KEY (`op`) DISTRIBUTED BY RANDOM BUCKETS AUTO"
        return self._create(name, self.definitions(columns), model, {"light_schema_change": "true"})

    def empty_stage(self, name: TableName) -> str:
        """TRUNCATE makes new tablets, which like CREATE fails while a back end is down."""
        return f"DELETE FROM {self.table(name)} WHERE `op` >= 0"

    def drop_table(self, name: TableName) -> str:
        """Tailrace drops only tables that it made, which need not go to the recycle bin."""
        return f"{super().drop_table(name)} FORCE"

    def replace_table(self, name: TableName, by: TableName, layout: Layout) -> list[str]:
        return [f"{self.alter_table(name)} REPLACE WITH TABLE {self.new_name(by)} PROPERTIES ('swap' = 'false')"]

    def rename_table(self, name: TableName, to: TableName) -> str:
        return f"{self.alter_table(name)} RENAME {self.new_name(to)}"

    def rename_column(self, name: TableName, spelled: str, to: str) -> str:
        return f"{self.alter_table(name)} RENAME COLUMN {self.quote(spelled)} {self.quote(to)}"
