from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, Literal

from tailrace.drivers import reaches
from tailrace.drivers.storage import StorageOptions
from tailrace.model.connector import Connector, Endpoint
from tailrace.model.errors import UsageError, how_to_install
from tailrace.model.reach import Reach, UrlKind

_TABLE_FORMATS = {
    "delta": ("deltalake", "tables.delta:DeltaTarget"),
    "iceberg": ("pyiceberg", "tables.iceberg.format:IcebergTarget"),
}
# The names beyond the storage's are properties of Iceberg's catalog.
_REACH = Reach(
    harmless=(*reaches.STORAGE.harmless, "token", "warehouse"),
    files=("*[._]file", "*[._]location"),
    places=(*reaches.STORAGE.places, "catalog", "uri", "warehouse"),
)


class LakeOptions(StorageOptions):
    format: Literal["json", "csv", "parquet", "avro", "delta", "iceberg"] = "parquet"
    catalog: str | dict[str, Any] | None = None
    """Iceberg's: a name from .pyiceberg.yaml, or pyiceberg's properties."""
    escape_formulas: bool = False
    """In CSV, puts an apostrophe before text that a spreadsheet would take for a formula."""


def create_target(endpoint: Endpoint) -> Any:
    options = endpoint.options
    for key, format_ in (("catalog", "iceberg"), ("escape_formulas", "csv")):
        if getattr(options, key) and options.format != format_:
            raise UsageError(f"Target {endpoint.name} has `{key}`, which is only for `format: {format_}`.")
    library, factory = _TABLE_FORMATS.get(options.format, (None, "plain_files:PlainTarget"))
    try:
        return resolve_name(f"{__name__}.{factory}")(endpoint)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        fix = how_to_install(options.format)
        raise UsageError(f"`format: {options.format}` needs {library}, which is not installed.", fix) from error


def _connector(title: str, tested_against: str, extra: str | None, url: UrlKind = UrlKind.PRIVILEGED) -> Connector:
    return Connector(
        title=title,
        factory="tailrace.targets.lake:create_target",
        method="JSON Lines, CSV, Parquet or Avro files; Delta Lake or Iceberg tables",
        guarantee="exactly once: a manifest commits each cycle, whose tables then appear one by one",
        tested_against=tested_against,
        extra=extra,
        options=LakeOptions,
        reach=replace(_REACH, url=url),
    )


FILE = _connector("Local files", "real local disk; Delta and Iceberg read by Spark 4.1", None, UrlKind.PATH)
S3 = _connector("Amazon S3", "MinIO, not AWS", "s3")
AZURE = _connector("Azure Blob Storage and ADLS", "Microsoft's emulator Azurite, not Azure", "az")
GCS = _connector("Google Cloud Storage", "gcp-storage-emulator, without fencing; not GCS", "gs")
HDFS = _connector("HDFS", "Hadoop 3.5, without Kerberos", "hdfs")
