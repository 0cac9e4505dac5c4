"""BigQuery as a target."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from google.api_core import exceptions as faults
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery
from google.oauth2 import service_account

from tailrace.model.connector import Endpoint
from tailrace.model.errors import Problem, Transient, UsageError
from tailrace.model.schema import Kind, TableName, Type
from tailrace.targets.bigquery.jobs import RETRY, Jobs, errors
from tailrace.targets.warehouse.address import Address
from tailrace.targets.warehouse.connection import Connection
from tailrace.targets.warehouse.dialect import CONTROL_SCHEMA, Layout, Warehouse
from tailrace.targets.warehouse.target import WarehouseTarget
from tailrace.targets.warehouse.types import USUAL, Types

_PAUSES = (2, 4, 8, 16, 32)
"""These are the seconds between attempts. BigQuery allows a table five loads in ten seconds."""


def create_target(endpoint: Endpoint) -> WarehouseTarget:
    return WarehouseTarget(endpoint, BigQuery(endpoint))


class _Types(Types):
    def name(self, type_: Type) -> str:
        name = super().name(type_)
        scale = type_.scale or 0
        whole_digits = (type_.precision or 0) - scale
        if name.startswith("NUMERIC") and (scale > 9 or whole_digits > 29):
            return f"BIG{name}"
        return name


class BigQuery(Warehouse):
    title = "BigQuery"
    types = _Types(
        {
            **USUAL,
            Kind.DECIMAL: "NUMERIC({},{})",
            Kind.INT: "INT64",
            Kind.BOOL: "BOOL",
            Kind.FLOAT: "FLOAT64",
            Kind.BINARY: "BYTES",
            Kind.TIME: "TIME",
            Kind.TIMESTAMP: "DATETIME",
            Kind.TIMESTAMPTZ: "TIMESTAMP",
        },
        longest=10 << 20,
        longest_binary=10 << 20,
        others={"NUMERIC": Type(Kind.DECIMAL, 38, 9), "BIGNUMERIC": Type(Kind.DECIMAL, 76, 38)},
    )
    most_tables = 96  # BigQuery allows 100, and the control tables count.
    most_files = 500  # BigQuery allows 1,500 a day, and loads that fail count.
    name_bytes = 300
    bad_in_table = r"[^\w -]"
    bad_in_schema = r"[^A-Za-z0-9_]|^_"  # A dataset that starts with _ is hidden from the catalog.
    bad_in_column = r"""[\x00-\x1f!"$()*,./;?@\[\\\]^`{}~]|(?i:^_(TABLE_|FILE_|PARTITION|ROW_TIMESTAMP|_ROOT__))"""
    type_columns = "DATA_TYPE"

    def __init__(self, endpoint: Endpoint) -> None:
        address = Address(endpoint.url, "bigquery://project", range(2))
        super().__init__(address.part(0))
        self._project = address.host
        self._options = endpoint.options
        self._folder = endpoint.folder
        self._location: str | None = endpoint.options.location
        """New datasets are made here. Unless the task file says, it is where the task's other datasets are."""

    @cached_property
    def _client(self) -> bigquery.Client:
        options = self._options
        credentials = None
        if (options.endpoint or "").startswith("http:"):
            credentials = AnonymousCredentials()
        elif options.credentials_file:
            path = self._folder / options.credentials_file
            try:
                credentials = service_account.Credentials.from_service_account_info(json.loads(path.read_bytes()))
            except (OSError, ValueError, TypeError, AttributeError) as error:
                reason = error.strerror if isinstance(error, OSError) else "it is not a service account's key, in JSON"
                raise UsageError(f"Cannot read {path}: {reason}.", "Check `credentials_file`.") from error
        where = {"api_endpoint": options.endpoint} if options.endpoint else None
        with errors():
            return bigquery.Client(self._project, credentials, location=options.location, client_options=where)

    def connect(self) -> Connection:
        return Jobs(self._client)

    def close(self) -> None:
        super().close()
        if client := vars(self).get("_client"):
            client.close()

    def upload(self, stage: TableName, file: Path) -> None:
        """Waits out the rate limit, since an error would start a table's whole load again."""
        for pause in _PAUSES:
            try:
                return self._load(stage, file, f"{file.stem}_{pause}")
            except Transient as error:
                if "Exceeded rate limits" not in error.message:
                    raise
            time.sleep(pause)
        self._load(stage, file, file.stem)

    def _load(self, stage: TableName, file: Path, job_id: str) -> None:
        client = self._client
        with errors(), file.open("rb") as rows:
            table = client.get_table(".".join([self._project, *self.place(stage)]), retry=RETRY)
            # Without the schema, BigQuery would take a time without a zone for one in UTC.
            config = bigquery.LoadJobConfig(
                source_format="PARQUET",
                schema=table.schema,
                write_disposition="WRITE_APPEND",
                create_disposition="CREATE_NEVER",
                decimal_target_types=["NUMERIC", "BIGNUMERIC"],
            )
            try:
                job = client.load_table_from_file(rows, table, job_id=job_id, job_config=config)
            except faults.Conflict:
                # The client repeated a request whose reply was lost.
                job = client.get_job(job_id, retry=RETRY)
            job.result()

    def _dataset(self, spelled: str) -> bigquery.Dataset | None:
        if re.search(self.bad_in_schema, spelled):
            return None
        with errors(), suppress(faults.NotFound):
            return self._client.get_dataset(bigquery.DatasetReference(self._project, spelled), retry=RETRY)
        return None

    def has_schema(self, spelled: str) -> bool:
        return self._dataset(spelled) is not None

    def table_problems(self, names: Sequence[TableName]) -> list[Problem]:
        """Every statement names a table and its stage, and BigQuery joins no tables of different locations."""
        control = self.place(TableName(CONTROL_SCHEMA, "")).schema
        schemas = sorted({control, *(self.place(name).schema for name in names)})
        locations = {"`location`": self._options.location} if self._options.location else {}
        for schema in schemas:
            dataset = self._dataset(schema)
            if dataset and dataset.location:
                locations[f"dataset {schema}"] = dataset.location
        if len({location.lower() for location in locations.values()}) > 1:
            found = ", ".join(f"{what} is {location}" for what, location in locations.items())
            fix = "Use datasets of one location. A dataset in the URL takes every table, the control tables too."
            return [Problem(f"BigQuery cannot write across locations: {found}.", fix)]
        self._location = next(iter(locations.values()), None)
        return []

    def create_schema(self, spelled: str) -> str:
        where = f" OPTIONS (location = {self.text(self._location)})" if self._location else ""
        return super().create_schema(spelled) + where

    def clustered(self, layout: Layout) -> str:
        names = ", ".join(map(self.quote, layout.clustering))
        return f" CLUSTER BY {names}" if names else ""

    def rename(self, name: TableName, spelled: str, to: str) -> None:
        """BigQuery renames no column that the table is clustered on."""
        with errors():
            table = self._client.get_table(".".join([self._project, *self.place(name)]), retry=RETRY)
        clustering = table.clustering_fields or []
        renamed = [to if self.caseless(column) == self.caseless(spelled) else column for column in clustering]
        if renamed != clustering:
            self._cluster(name, None)
        super().rename(name, spelled, to)
        if renamed != clustering:
            self._cluster(name, renamed)

    def _cluster(self, name: TableName, columns: list[str] | None) -> None:
        table = bigquery.Table(".".join([self._project, *self.place(name)]))
        table.clustering_fields = columns
        with errors():
            self._client.update_table(table, ["clustering_fields"], retry=RETRY)

    def catalog(self, schema: str) -> str | None:
        return f"{self.quote(schema)}.INFORMATION_SCHEMA.COLUMNS" if self.has_schema(schema) else None

    def quote(self, spelled: str) -> str:
        return "`" + spelled.replace("\\", "\\\\").replace("`", "\\`") + "`"

    def cast(self, value: str, type_: Type) -> str:
        return f"CAST({value} AS {self.types.name(type_).partition('(')[0]})"

    def same(self, left: str, right: str, type_: Type) -> str:
        """BigQuery's joins need an equality. Adding zero takes the sign off a zero."""
        zero = " + 0" if type_.kind is Kind.FLOAT else ""
        return f"TO_JSON_STRING({left}{zero}) = TO_JSON_STRING({right}{zero})"
