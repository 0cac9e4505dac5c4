"""Snowflake as a target."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import snowflake.connector
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from snowflake.connector import errors as faults

from tailrace.drivers.error_codes import without_names
from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, TableError, TailraceError, Transient, UsageError
from tailrace.model.schema import TEXT, Kind, TableName, Type
from tailrace.model.secrets import conceal, current
from tailrace.targets.warehouse.address import Address
from tailrace.targets.warehouse.connection import Connection, DriverConnection, by_sqlstate
from tailrace.targets.warehouse.dialect import Layout, Warehouse
from tailrace.targets.warehouse.target import WarehouseTarget
from tailrace.targets.warehouse.types import DOUBLE, USUAL, Types

_EXAMPLE = "snowflake://user@account/database?warehouse=NAME"
_SETTINGS = {
    "AUTOCOMMIT": True,
    "TIMEZONE": "UTC",
    "QUERY_TAG": "tailrace",
    "QUOTED_IDENTIFIERS_IGNORE_CASE": False,
    "ERROR_ON_NONDETERMINISTIC_MERGE": True,
    "ABORT_DETACHED_QUERY": True,
    "LOCK_TIMEOUT": 900,
    "ROWS_PER_RESULTSET": 0,
}
_NO_WAREHOUSE = 606
_NO_SUCH_OBJECT = "02000"
_EXPIRED = (390111, 390112, 390114)
_SIGN_IN = re.compile(
    r"(?i)\b(JWT|password|authenticat|access token|not granted|not authorized|is not allowed to access|locked)"
)
"""The driver gives a refusal the same number as a server that it cannot reach."""
_RESERVED_COLUMNS = ("current_date", "current_time", "current_timestamp", "current_user", "localtime", "localtimestamp")
"""No column may have these names in upper case, even in quotes."""


def create_target(endpoint: Endpoint) -> WarehouseTarget:
    return WarehouseTarget(endpoint, Snowflake(endpoint))


def _unquoted(name: str) -> str:
    """Plain lower-case names become upper case, as they do in a query that does not quote them."""
    return name.upper() if re.fullmatch(r"[a-z_][a-z0-9_$]*", name) else name


class Snowflake(Warehouse):
    title = "Snowflake"
    types = Types(
        {
            **USUAL,
            Kind.DECIMAL: "NUMBER({},{})",
            Kind.INT: "NUMBER(19,0)",
            Kind.TEXT: "VARCHAR",
            Kind.BINARY: "BINARY",
            Kind.TIME: "TIME(6)",
            Kind.TIMESTAMP: "TIMESTAMP_NTZ(6)",
            Kind.TIMESTAMPTZ: "TIMESTAMP_LTZ(6)",
        },
        longest=16 << 20,
        longest_binary=8 << 20,
        largest_scale=37,
        others={"TEXT": TEXT, "FLOAT": DOUBLE},
    )

    def __init__(self, endpoint: Endpoint) -> None:
        options = ("warehouse", "role", "host", "protocol")
        address = Address(endpoint.url, _EXAMPLE, range(1, 3), options)
        super().__init__(address.part(1))
        self._address = address
        self._options = endpoint.options
        self._folder = endpoint.folder
        conceal(self._options.private_key_passphrase or "")
        if not address.user or not (address.password or self._options.private_key_file):
            fix = "Put the user in the URL, and `private_key_file: PATH` beside it."
            raise UsageError("The Snowflake target has no user, or nothing to sign in with.", fix)

    def _private_key(self) -> bytes:
        path = self._folder / self._options.private_key_file
        passphrase = current(self._options.private_key_passphrase)
        fix = "Check `private_key_file` and `private_key_passphrase`."
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), passphrase.encode() if passphrase else None)
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            reason: str | None = "it is not PEM in ASCII, or the passphrase is wrong"
            if isinstance(error, OSError):
                reason = error.strerror
            elif isinstance(error, TypeError):
                reason = "it has no passphrase, and one is given" if passphrase else "it needs a passphrase"
            raise UsageError(f"Cannot read the private key {path}: {reason}.", fix) from error
        if not isinstance(key, RSAPrivateKey):
            raise UsageError(f"The private key {path} is not an RSA key.", fix)
        return key.private_bytes(
            serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def connect(self) -> Connection:
        address = self._address
        login: dict[str, Any] = {"password": address.password}
        if self._options.private_key_file:
            login = {"authenticator": "SNOWFLAKE_JWT", "private_key": self._private_key()}
        with self._errors(connecting=True):
            driver = snowflake.connector.connect(
                account=address.host.removesuffix(".snowflakecomputing.com"),
                user=address.user,
                database=address.path[0],
                application="Tailrace",
                session_parameters=dict(_SETTINGS),
                login_timeout=20,
                # Otherwise the driver would ask every cloud's metadata address where it runs.
                platform_detection_timeout_seconds=0.0,
                **({"port": address.port} if address.port else {}),
                **address.options,
                **login,
            )
        return DriverConnection(driver, self._errors)

    @contextmanager
    def _errors(self, connecting: bool = False) -> Iterator[None]:
        try:
            yield
        except (faults.Error, OSError) as error:
            reason = " ".join(str(getattr(error, "raw_msg", None) or error).split())
            number = getattr(error, "errno", None)
            message = f"Snowflake reports: {reason}"
            words = without_names(reason)
            if connecting and _SIGN_IN.search(words):
                raise TailraceError(message, "Check the user, the role, and the user's RSA_PUBLIC_KEY.") from error
            if connecting:
                raise Transient(f"Cannot connect to Snowflake: {reason}", "Check the account in its URL.") from error
            if number == _NO_WAREHOUSE or re.search(r"(?i)warehouse .* (suspended|cannot be resumed)", words):
                fix = "Resume the warehouse, and check that the URL names it and that the role has USAGE on it."
                raise Transient(message, fix) from error
            if number in _EXPIRED or not isinstance(error, faults.ProgrammingError | faults.IntegrityError):
                raise Transient(message) from error
            if error.sqlstate == _NO_SUCH_OBJECT:
                raise TableError(message) from error
            raise by_sqlstate(error.sqlstate, message) from error

    def upload(self, stage: TableName, file: Path) -> None:
        # A table's own stage needs no grant, and goes with the table.
        schema, name = self.place(stage)
        folder = f"@{self.quote(schema)}.%{name}/{file.stem}/"
        folder = folder if re.fullmatch(r'[\w@".%/]+', folder) else self.text(folder)
        self.run(
            f"PUT {self.text(f'file://{file.as_posix()}')} {folder} AUTO_COMPRESS = FALSE OVERWRITE = TRUE",
            f"COPY INTO {self.table(stage)} FROM {folder} "
            # By default, the text \N would be loaded as NULL.
            "FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE NULL_IF = ()) "
            "MATCH_BY_COLUMN_NAME = CASE_INSENSITIVE ON_ERROR = ABORT_STATEMENT PURGE = TRUE",
        )

    def obstacle(self) -> Problem | None:
        """Asks only what Snowflake answers without a running warehouse."""
        ((name,),) = self.query("SELECT CURRENT_WAREHOUSE()")
        if name is None:
            fix = "Add ?warehouse=NAME to the URL, and grant the role USAGE on it."
            return Problem("The Snowflake session has no warehouse.", fix)
        with self.borrow() as connection, self._errors():
            assert isinstance(connection, DriverConnection)
            cursor = connection.driver.cursor(snowflake.connector.DictCursor)
            cursor.execute(f"SHOW WAREHOUSES LIKE {self.text(name)}")
            rows = [row for row in cursor.fetchall() if row["name"] == name]
        if any(row["state"] == "SUSPENDED" and str(row["auto_resume"]).lower() != "true" for row in rows):
            message = f"The Snowflake warehouse {name} is suspended, and does not resume by itself."
            return Problem(message, "Let it:", (f"ALTER WAREHOUSE {self.quote(name)} SET AUTO_RESUME = TRUE;",))
        return None

    def problems(self) -> list[Problem]:
        if self.query("SELECT CURRENT_DATABASE()") == [(None,)]:
            message = f"Snowflake has no database {self._address.path[0]} that this role may use."
            return [Problem(message, "Create it, and grant the role USAGE and CREATE SCHEMA on it.")]
        return [problem] if (problem := self.obstacle()) else []

    def spell(self, name: str) -> str:
        return name.lower() if _unquoted(name) in map(str.upper, _RESERVED_COLUMNS) else _unquoted(name)

    def place(self, name: TableName) -> TableName:
        return TableName(_unquoted(self._home or name.schema), _unquoted(name.name))

    def caseless(self, spelled: str) -> str:
        return spelled

    def same(self, left: str, right: str, type_: Type) -> str:
        return f"EQUAL_NULL({left}, {right})"

    def new_name(self, name: TableName) -> str:
        return self.table(name)

    def create_table(self, name: TableName, layout: Layout) -> str:
        if not (volume := self._options.external_volume):
            return super().create_table(name, layout)
        table = f"{self.table(name)} ({self.definitions(layout.columns)}){self.clustered(layout)}"
        storage = f"CATALOG = 'SNOWFLAKE' EXTERNAL_VOLUME = {self.text(volume)}"
        return f"CREATE ICEBERG TABLE IF NOT EXISTS {table} {storage}"

    def create_control(self, name: TableName, columns: Mapping[str, Type], key: Sequence[str]) -> str:
        return super().create_table(name, Layout(columns, key))

    def create_stage(self, name: TableName, columns: Mapping[str, Type]) -> str:
        return (
            f"CREATE TRANSIENT TABLE {self.table(name)} ({self.definitions(columns)}) DATA_RETENTION_TIME_IN_DAYS = 0"
        )

    def alter_table(self, name: TableName) -> str:
        return f"ALTER {'ICEBERG ' if self._options.external_volume else ''}TABLE {self.table(name)}"

    def replace_table(self, name: TableName, by: TableName, layout: Layout) -> list[str]:
        if self._options.external_volume:
            return super().replace_table(name, by, layout)
        head = f"CREATE OR REPLACE TABLE {self.table(name)}{self.clustered(layout)} COPY GRANTS"
        return [f"{head} AS SELECT * FROM {self.table(by)}", self.drop_table(by)]
