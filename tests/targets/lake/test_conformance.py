import pytest

from tailrace.conformance.targets import TargetConformance

heavy, soak = pytest.mark.heavy, pytest.mark.soak


class TestLake(TargetConformance):
    @pytest.fixture(
        params=[
            "local-json",
            "local-parquet",
            "local-delta",
            pytest.param("local-iceberg", marks=heavy),
            pytest.param("azurite-parquet", marks=heavy),
            *(
                pytest.param(f"local-{format_}", marks=soak)
                for format_ in ("csv", "avro", "iceberg-sql", "iceberg-rest")
            ),
            *(pytest.param(f"minio-{format_}", marks=soak) for format_ in ("parquet", "delta", "iceberg")),
            pytest.param("azurite-delta", marks=soak),
        ]
    )
    def driver(self, request, make_lake):
        return make_lake(request.param)
