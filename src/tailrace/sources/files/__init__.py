from dataclasses import replace

from tailrace.drivers import reaches
from tailrace.model.connector import Connector
from tailrace.model.reach import UrlKind
from tailrace.sources.files.options import FilesOptions

_READING = ("key", "keys", "parents", "delimiter", "encoding", "record", "layout_field", "layouts", "count_field")
_DIALECT = ("quote", "escape", "skip_rows", "skip_last_rows")
_REACH = replace(
    reaches.STORAGE, harmless=(*reaches.STORAGE.harmless, *_READING, *_DIALECT), files=("copybook",), subpaths=("path",)
)


def _connector(title: str, tested_against: str, url: UrlKind = UrlKind.PRIVILEGED) -> Connector:
    return Connector(
        title=title,
        factory="tailrace.sources.files.source:FileSource",
        method="compares each new copy of a file with the last",
        guarantee="the net changes between two copies",
        tested_against=tested_against,
        options=FilesOptions,
        reach=replace(_REACH, url=url),
    )


_UNTRIED = "not run; the same code as for local files and S3"

FILE = _connector("Files", "real files", UrlKind.PATH)
S3 = _connector("Files on S3", "MinIO")
AZURE = _connector("Files on Azure Storage", _UNTRIED)
GCS = _connector("Files on Google Cloud Storage", _UNTRIED)
HDFS = replace(_connector("Files on HDFS", "Hadoop 3.5, without Kerberos"), extra="hdfs")
