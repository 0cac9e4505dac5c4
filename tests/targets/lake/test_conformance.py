import pytest

from tailrace.conformance.targets import TargetConformance
from tests.targets.lake.readers import Lake

heavy, soak = pytest.mark.heavy, pytest.mark.soak


class TestLake(TargetConformance):
    @pytest.fixture(
        params=[
            "local-json",
            "local-parquet",
            "local-delta",
            pytest.param("local-iceberg", marks=heavy),
            pytest.param("azurite-parquet", marks=heavy),
            *(pytest.param(f"local-{format_}", marks=soak) for format_ in ("csv", "avro", "iceberg-sql")),
            *(pytest.param(f"minio-{format_}", marks=soak) for format_ in ("parquet", "delta", "iceberg")),
            pytest.param("azurite-delta", marks=soak),
        ]
    )
    def driver(self, request, make_store, tmp_path):
        kind, format_, *sql = request.param.split("-")
        options = {"catalog": {"uri": f"sqlite:///{tmp_path}/catalog.db"}} if sql else {}
        return Lake(make_store(kind), format_, **options)
