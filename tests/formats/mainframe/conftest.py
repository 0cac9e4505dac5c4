import io
import json
from decimal import Decimal

import pytest

from tailrace.formats.mainframe.copybook.tree import parse_copybook
from tailrace.formats.mainframe.layout import Layout
from tailrace.formats.mainframe.nested import as_json, as_typed
from tailrace.formats.mainframe.options import RecordOptions
from tailrace.formats.mainframe.records import RecordReader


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
