from collections import Counter
from contextlib import closing

import pytest

from tailrace.model.connector import Endpoint
from tailrace.sources.postgres import CONNECTOR
from tests.servers.postgres_database import PINNED


@pytest.fixture(params=[None, *(pytest.param(version, marks=pytest.mark.heavy) for version in (14, 18))])
def postgres_version(request):
    return request.param


@pytest.fixture
def reader(source, cleanup):
    with closing(CONNECTOR.create(Endpoint(source.url, CONNECTOR.options(), "shop"))) as reader:
        yield reader
        cleanup.close()


@pytest.fixture
def stored(source):
    """A table's rows as the server itself spells them, through none of our code."""
    with source.connect(options=PINNED, prepare_threshold=None) as connection:

        def rows(table):
            result = connection.execute(f"SELECT * FROM {table}").pgresult
            cells = ([result.get_value(row, i) for i in range(result.nfields)] for row in range(result.ntuples))
            return Counter(tuple(None if cell is None else cell.decode() for cell in row) for row in cells)

        yield rows
