import io
import json
from decimal import Decimal

import pytest

from tailrace.formats.copybook import parse_copybook
from tailrace.formats.record_layout import Layout, as_json, as_typed
from tailrace.formats.record_options import RecordOptions
from tailrace.formats.records import RecordReader


@pytest.fixture(scope="session")
def decode():
    """decode(copybook text, bytes, **options): the records as `tailrace decode` prints them."""

    def run(copybook, data, **options):
        layout = Layout(parse_copybook(copybook), RecordOptions(**options))
        reader, records = RecordReader(layout), []
        for piece in reader.read(io.BytesIO(data)):
            assert as_typed(layout.record, piece.records).type == as_typed(layout.record, reader.empty()).type
            records += [
                json.loads(line, parse_float=Decimal) for line in as_json(layout.record, piece.records).to_pylist()
            ]
        return records

    return run
