from tailrace.model.connector import Connector
from tailrace.sources.files.options import FilesOptions


def _connector(title: str, tested_against: str) -> Connector:
    return Connector(
        title=title,
        factory="tailrace.sources.files.source:FileSource",
        method="compares each new copy of a file with the last",
        guarantee="the net changes between two copies",
        tested_against=tested_against,
        options=FilesOptions,
    )


_UNTRIED = "not run; the same code as for local files and S3"

FILE = _connector("Files", "real files")
S3 = _connector("Files on S3", "MinIO")
AZURE = _connector("Files on Azure Storage", _UNTRIED)
GCS = _connector("Files on Google Cloud Storage", _UNTRIED)
HDFS = _connector("Files on HDFS", _UNTRIED)
