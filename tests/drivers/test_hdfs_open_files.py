"""The rule that tells an open file on HDFS from a closed one, given what a NameNode would answer."""

from types import SimpleNamespace

import pytest

from tailrace.drivers import hdfs

BLOCK = 1024


@pytest.mark.parametrize(
    ("length", "modified", "charged", "readable", "is_open"),
    [
        pytest.param(2 * BLOCK, 1, 2 * BLOCK, 2 * BLOCK, False, id="closed, whole blocks, times set alike"),
        pytest.param(2 * BLOCK, 1, 3 * BLOCK, 2 * BLOCK, True, id="writing its third block"),
        pytest.param(10, 1, 10, 10, False, id="closed, times set alike"),
        pytest.param(10, 1, BLOCK, 0, True, id="flushed"),
        pytest.param(0, 1, 0, 0, True, id="just created"),
        pytest.param(0, 2, 0, 0, False, id="closed and empty"),
    ],
)
def test_open_files_are_told_from_closed_ones(monkeypatch, length, modified, charged, readable, is_open):
    status = SimpleNamespace(
        path="/a.csv", length=length, modification_time=modified, access_time=1, blocksize=BLOCK, replication=3
    )
    client = SimpleNamespace(
        get_file_info=lambda _: status,
        get_content_summary=lambda _: SimpleNamespace(space_consumed=3 * charged),
        read=lambda _: SimpleNamespace(size=readable),
    )
    monkeypatch.setattr(hdfs, "Client", lambda *_: client)
    assert hdfs.Hdfs("").is_being_written("/a.csv") is is_open
