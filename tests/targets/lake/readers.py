"""Reads a lake as its users would, with other libraries than wrote it.

JSON and CSV: Python's own. Parquet: Polars. Avro: Apache's library. Delta: Polars, over delta-rs's reading of the
commits that Tailrace writes. Iceberg: Polars, with its own scan planning, except that it leaves a table to
pyiceberg if one delete file names several data files.
"""

import csv
import io
import json
from dataclasses import dataclass, field
from urllib.parse import quote

import duckdb
import polars
import pyarrow as pa
from pyarrow import fs

from tailrace.conformance.targets import TargetDriver
from tailrace.model import connector
from tailrace.model.connector import Endpoint
from tailrace.model.schema import Kind, Type
from tailrace.targets.lake.encodings import avro_name
from tailrace.targets.lake.folder import table_path
from tests.harness.duckdb_file import DuckDBReader


@dataclass
class Store:
    """A folder, and how each library reaches it."""

    url: str
    files: fs.FileSystem
    root: str
    options: dict = field(default_factory=dict)
    object_store: dict = field(default_factory=dict)
    iceberg: dict = field(default_factory=dict)

    def listing(self, path=""):
        selector = fs.FileSelector(f"{self.root}/{path}".rstrip("/"), allow_not_found=True, recursive=True)
        found = (info.path for info in self.files.get_file_info(selector) if info.is_file)
        return sorted(name.removeprefix(f"{self.root}/") for name in found)

    def read(self, path):
        with self.files.open_input_file(f"{self.root}/{path}") as stream:
            return stream.read()


def local_store(folder):
    return Store(f"file://{folder}", fs.LocalFileSystem(), str(folder))


def minio_store(server):
    root, options = f"{server.create_bucket()}/lake", server.options()
    keys = {"access_key_id": options["access_key"], "secret_access_key": options["secret_key"], "region": "us-east-1"}
    object_store = {f"aws_{name}": value for name, value in keys.items()}
    object_store |= {"aws_endpoint_url": options["endpoint"], "aws_allow_http": "true"}
    iceberg = {f"s3.{name.replace('_', '-')}": value for name, value in keys.items()}
    return Store(
        f"s3://{root}", server.files(), root, options, object_store, iceberg | {"s3.endpoint": options["endpoint"]}
    )


def azurite_store(server):
    root, options = f"{server.create_container()}/lake", server.options()
    account, key, place = options["access_key"], options["secret_key"], options["endpoint"].removeprefix("http://")
    places = {"blob_storage_authority": place, "dfs_storage_authority": place}
    files = fs.AzureFileSystem(
        account, account_key=key, blob_storage_scheme="http", dfs_storage_scheme="http", **places
    )
    object_store = {"account_name": account, "account_key": key, "endpoint": f"http://{place}/{account}"}
    return Store(f"az://{root}", files, root, options, object_store | {"allow_http": "true"})


class Lake(TargetDriver):
    def __init__(self, store, format_, **options):
        self.store, self.format = store, format_
        self.options = {"format": format_, **store.options, **options}
        if format_ not in ("json", "csv"):
            self.unfit = (Type(Kind.DECIMAL, 10, 2), "1.50", "NaN")

    def spec(self, **keys):
        """For a task file."""
        return {"url": self.store.url, **self.options, **keys}

    def open(self, task):
        found = connector.find("target", connector.scheme_of(self.store.url))
        return found.create(Endpoint(self.store.url, found.options(**self.options), task, "default"))

    def footprint(self):
        return [path for path in self.store.listing() if "/journal/" not in path]

    def read(self, table, columns):
        names = [avro_name(column.name) if self.format == "avro" else column.name for column in columns]
        if self.format in ("json", "csv"):
            records = [record for content in self.contents(table) for record in _RECORDS[self.format](content)]
            return [tuple(record.get(name) for name in names) for record in records] or None
        if (rows := self.table(table)) is None:
            return None
        with duckdb.connect(config={"threads": 1}) as connection:
            connection.execute("SET TimeZone = 'UTC'").from_arrow(rows).to_table("copy")
            return list(DuckDBReader(connection).rows(("main", "copy"), names))

    def contents(self, table):
        return [self.store.read(path) for path in self.store.listing(table_path(table))]

    def table(self, table):
        """As Arrow, or None."""
        if self.format in ("delta", "iceberg"):
            return self._delta(table) if self.format == "delta" else self._iceberg(table)
        parts = [_TABLES[self.format](content) for content in self.contents(table)]
        return pa.concat_tables(parts, promote_options="permissive") if parts else None

    def delta_table(self, table):
        from deltalake import DeltaTable

        url = quote(f"{self.store.url}/{table_path(table)}", safe="/:")
        return DeltaTable(url, storage_options=self.store.object_store)

    def _delta(self, table):
        if not any(path.endswith(".json") for path in self.store.listing(f"{table_path(table)}/_delta_log")):
            return None
        # Polars quotes an object's path twice, and then does not find it.
        if self.store.object_store and quote(table_path(table)) != table_path(table):
            return self.delta_table(table).to_pyarrow_table(engine="datafusion")
        return polars.read_delta(self.delta_table(table), storage_options=self.store.object_store or None).to_arrow()

    def catalog(self):
        from pyiceberg.catalog import load_catalog

        # Unless it is told otherwise, pyiceberg asks for credentials, which a catalog may refuse.
        properties = {"header.X-Iceberg-Access-Delegation": "", **self.options["catalog"], **self.store.iceberg}
        return load_catalog("default", **properties)

    def iceberg_table(self, table):
        from pyiceberg.table import StaticTable

        if "catalog" in self.options:
            return self.catalog().load_table(tuple(table)) if self.catalog().table_exists(tuple(table)) else None
        if not self.store.files.get_file_info(
            f"{self.store.root}/{table_path(table)}/metadata/version-hint.text"
        ).is_file:
            return None
        return StaticTable.from_metadata(f"{self.store.url}/{table_path(table)}", self.store.iceberg)

    def _iceberg(self, table):
        if (found := self.iceberg_table(table)) is None:
            return None
        rows = polars.scan_iceberg(found, storage_options=self.store.iceberg or None).collect()
        return rows.rename({"_tailrace_deleted": "_deleted"}, strict=False).to_arrow()


def _json_records(content):
    for line in content.splitlines():
        record = json.loads(line, parse_int=str, parse_float=str)
        yield {name: "ft"[value] if isinstance(value, bool) else value for name, value in record.items()}


def _csv_records(content):
    # Python 3.11 cannot tell an empty field from a quoted empty one, so the first gets a mark.
    pieces = content.decode().split('"')
    for index in range(0, len(pieces), 2):
        for gap in (",,", ",,", ",\n", "\n,"):
            pieces[index] = pieces[index].replace(gap, f"{gap[0]}\uffff{gap[1]}")
    for record in csv.DictReader(io.StringIO('"'.join(pieces), newline="")):
        yield {name: None if value == "\uffff" else value for name, value in record.items()}


def parquet_table(content):
    return polars.read_parquet(content).to_arrow()


def _avro_table(content):
    import warnings

    from avro.datafile import DataFileReader
    from avro.io import DatumReader

    with warnings.catch_warnings(action="ignore"), DataFileReader(io.BytesIO(content), DatumReader()) as reader:
        fields, records = json.loads(reader.schema)["fields"], list(reader)
    columns = {}
    for name, (_, type_) in ((each["name"], each["type"]) for each in fields):
        logical = type_.get("logicalType") if isinstance(type_, dict) else None
        known = {"local-timestamp-micros": pa.timestamp("us"), "timestamp-micros": pa.timestamp("us", "UTC")}
        columns[name] = pa.array([record[name] for record in records], known.get(logical))
    return pa.table(columns)


_RECORDS = {"json": _json_records, "csv": _csv_records}
_TABLES = {"parquet": parquet_table, "avro": _avro_table}
