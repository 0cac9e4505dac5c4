"""A Databricks SQL warehouse, with Unity Catalog, as a target."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from databricks import sql
from databricks.sql import exc as faults
from urllib3.exceptions import HTTPError

from tailrace.model.connector import Endpoint
from tailrace.model.errors import TailraceError, Transient, UsageError
from tailrace.model.schema import Kind, TableName, Type
from tailrace.model.secrets import conceal
from tailrace.targets.databricks.oauth import ServicePrincipal
from tailrace.targets.warehouse.address import Address
from tailrace.targets.warehouse.connection import Connection, DriverConnection, by_sqlstate
from tailrace.targets.warehouse.dialect import CONTROL_SCHEMA, Layout, Warehouse, one_of
from tailrace.targets.warehouse.target import WarehouseTarget
from tailrace.targets.warehouse.types import USUAL, Types

_EXAMPLE = "databricks://token:TOKEN@host/catalog?http_path=/sql/1.0/warehouses/ID"
_VOLUME = TableName(CONTROL_SCHEMA, "tailrace_files")
# An error's class stands in brackets, and Java's in full. Names of tables and columns stand in backticks.
_PASSING = re.compile(
    r"\[DELTA_(CONCURRENT|METADATA_CHANGED|PROTOCOL_CHANGED)|(?<![\w`])Concurrent\w+Exception:|Invalid SessionHandle"
)
# Column mapping lets columns be renamed and dropped, and have any name.
_PROPERTIES = "'delta.columnMapping.mode' = 'name', 'delta.feature.timestampNtz' = 'supported'"
_MEASURED_COLUMNS = 32
"""Delta keeps statistics of a table's first columns only, and clusters on no others."""


def create_target(endpoint: Endpoint) -> WarehouseTarget:
    return WarehouseTarget(endpoint, Databricks(endpoint))


@contextmanager
def _errors(connecting_to: str = "") -> Iterator[None]:
    """The connector lets the errors of urllib3 through."""
    try:
        yield
    except (faults.Error, HTTPError, OSError) as error:
        reason = " ".join(str(error).split())
        state = re.search(r"SQLSTATE: (\w{5})", reason)
        reason = reason[:1000]
        message = f"Databricks reports: {reason}"
        if getattr(error, "context", {}).get("http-code") in (401, 403, 404):
            fix = "Check `http_path`, and that the token or the service principal may use the warehouse."
            raise TailraceError(message, fix) from error
        if _PASSING.search(reason) or not isinstance(error, faults.ServerOperationError):
            if connecting_to:
                message = f"Cannot connect to Databricks at {connecting_to}: {reason}"
            raise Transient(message) from error
        raise by_sqlstate(state[1] if state else None, message) from error


class _Connection(DriverConnection):
    def changed(self, cursor: Any) -> int:
        counts = cursor.description and cursor.description[0][0] == "num_affected_rows"
        return int(cursor.fetchall()[0][0]) if counts else 0


class Databricks(Warehouse):
    title = "Databricks"
    types = Types(
        {
            **USUAL,
            Kind.BINARY: "BINARY",
            Kind.TIMESTAMP: "TIMESTAMP_NTZ",
            Kind.TIMESTAMPTZ: "TIMESTAMP",
        },
        longest=256 << 20,
        longest_binary=256 << 20,
        others={"INT": Type(Kind.INT, 32), "SMALLINT": Type(Kind.INT, 16), "VARCHAR": Type(Kind.TEXT)},
    )
    transactional = False
    # Spark substitutes ${name} anywhere in a statement.
    bad_in_table = r"[\x00-\x20./\x7f]|\$\{"
    bad_in_column = r"\x00|\$\{"
    type_columns = "FULL_DATA_TYPE"
    collation_column = "NULL"  # A collation is part of the type, which is then not supported.

    def __init__(self, endpoint: Endpoint) -> None:
        address = Address(endpoint.url, _EXAMPLE, range(3), ("http_path", "catalog", "schema"))
        super().__init__(address.part(1) or address.options.get("schema"))
        self._address = address
        self._catalog = address.part(0) or address.require("catalog")
        self._http_path = address.require("http_path")
        self._place = f"{address.host}:{address.port or 443}"
        self._principal = self._service_principal(endpoint.options.client_id, endpoint.options.client_secret)
        if not address.password and not self._principal:
            raise address.invalid("has no token, and no `client_id` and `client_secret` beside it")

    def _service_principal(self, client_id: str | None, client_secret: str | None) -> ServicePrincipal | None:
        if not client_id and not client_secret:
            return None
        conceal(client_secret or "")
        if not client_id or not client_secret or self._address.password:
            fix = "Give either a token in the URL, or both `client_id` and `client_secret` beside it."
            raise UsageError("The Databricks target has half a service principal, or a token as well.", fix)
        return ServicePrincipal(self._place, client_id, client_secret)

    def connect(self) -> Connection:
        login: dict[str, Any] = {"access_token": self._address.password}
        if self._principal:
            # Inside the connector, a refusal would look like a network's failure.
            self._principal.headers()
            login = {"credentials_provider": self._principal}
        with _errors(self._place):
            driver = sql.connect(
                server_hostname=self._address.host,
                http_path=self._http_path,
                catalog=self._catalog,
                session_configuration={"timezone": "UTC", "ansi_mode": "true"},
                staging_allowed_local_path=tempfile.gettempdir(),
                user_agent_entry="Tailrace",
                enable_telemetry=False,
                _port=self._address.port or 443,
                _retry_stop_after_attempts_count=8,
                # Through pandas, NaN would come back as NULL.
                _disable_pandas=True,
                **login,
            )
        return _Connection(driver, _errors)

    def prepare_staging(self) -> None:
        self.run(f"CREATE VOLUME IF NOT EXISTS {self.table(_VOLUME)}")

    def upload(self, stage: TableName, file: Path) -> None:
        remote = self.text("/".join(["/Volumes", self._catalog, *self.place(_VOLUME), file.name]))
        try:
            self.run(
                f"PUT {self.text(file.as_posix())} INTO {remote} OVERWRITE",
                # By default Spark would shift dates before 1582 to another calendar.
                f"COPY INTO {self.table(stage)} FROM {remote} FILEFORMAT = PARQUET "
                "FORMAT_OPTIONS ('datetimeRebaseMode' = 'CORRECTED')",
            )
        finally:
            with suppress(TailraceError):
                self.run(f"REMOVE {remote}")

    def quote(self, spelled: str) -> str:
        return "`" + spelled.replace("`", "``") + "`"

    def text(self, value: str) -> str:
        return super().text(value).replace("${", r"\u0024{")

    def same(self, left: str, right: str, type_: Type) -> str:
        return f"{left} <=> {right}"

    def named(self, column: str, spelled: Sequence[str]) -> str:
        """Unity Catalog keeps names in lower case, and a function on its column would make it scan them all."""
        return one_of(column, [self.text(name.lower()) for name in spelled])

    def clustered(self, layout: Layout) -> str:
        measured = list(layout.columns)[:_MEASURED_COLUMNS]
        return super().clustered(replace(layout, sought_by=[name for name in layout.sought_by if name in measured]))

    def _storage(self, layout: Layout) -> str:
        return f"USING DELTA{self.clustered(layout)} TBLPROPERTIES ({_PROPERTIES})"

    def create_table(self, name: TableName, layout: Layout) -> str:
        table = f"{self.table(name)} ({self.definitions(layout.columns)})"
        return f"CREATE TABLE IF NOT EXISTS {table} {self._storage(layout)}"

    def new_name(self, name: TableName) -> str:
        return self.table(name)

    def replace_table(self, name: TableName, by: TableName, layout: Layout) -> list[str]:
        head = f"CREATE OR REPLACE TABLE {self.table(name)} {self._storage(layout)}"
        return [f"{head} AS SELECT * FROM {self.table(by)}", self.drop_table(by)]
