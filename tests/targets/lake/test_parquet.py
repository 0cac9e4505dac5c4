"""What Spark needs of a Parquet file, checked without it."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.targets.lake.encodings import write_parquet


def column_chunk(values):
    stream = io.BytesIO()
    write_parquet(stream, pa.table({"value": values}))
    return pq.read_metadata(stream).row_group(0).column(0)


def test_booleans_are_plain():
    assert "PLAIN" in column_chunk([True, False, None]).encodings


def test_floats_have_bounds_only_if_these_cover_every_value():
    assert column_chunk([1.0, None, 2.0]).statistics.max == 2.0
    assert column_chunk([1.0, float("nan"), 2.0]).statistics is None
