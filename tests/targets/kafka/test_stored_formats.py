"""What version 1 stored must stay readable, and what a later version stores must be refused."""

import pytest

from tailrace.model.checkpoint import FORMAT_VERSION, Checkpoint, Phase, TableState
from tailrace.model.errors import TailraceError
from tailrace.model.position import Position
from tailrace.targets.kafka.progress import Progress, Tally
from tailrace.targets.kafka.status import Claim, Status, claims

NEWER = b'{"format_version": %d, "position": 5}' % (FORMAT_VERSION + 1)
STATUS = {
    "owner": b"someone",
    "checkpoint": b'{"source":"s","position":{"mark":"02","resume":""},"cycle_id":7,"next_seq":9,"format_version":1}',
    "table/public.t": b'{"phase":"streaming","since":"01"}',
    "progress/public.t": b'{"sent":{"count":3,"checksum":4},"passed":{"count":1,"checksum":2},"mark":"03","since":"01",'
    b'"loading":true}',
    "cycle/7": b'{"id":7,"from_position":"01","to_position":"02","started_at":"2030-01-02T03:04:05Z",'
    b'"committed_at":"2030-01-02T03:04:05Z","source_committed_at":null,"tables":{}}',
}


def test_the_status_of_version_1_is_read():
    status, tables = Status("topic", STATUS), {"public.t": TableState(Phase.STREAMING, since="01")}
    assert (status.owner, status.checkpoint()) == ("someone", Checkpoint("s", Position("02"), None, 7, 9, tables))
    assert status.progress() == {"public.t": Progress(Tally(3, 4), Tally(1, 2), "03", "01", loading=True)}
    assert [record.id for record in status.cycles()] == [7]


@pytest.mark.parametrize(
    ("value", "words"), [(NEWER, "Upgrade"), (b"{}", "not Tailrace's"), (b'{"format_version": []}', "not Tailrace's")]
)
def test_another_status_is_refused(value, words):
    with pytest.raises(TailraceError, match=words):
        Status("topic", STATUS | {"checkpoint": value})


def test_a_newer_claim_is_refused_only_where_it_matters():
    entries = {"a": b'{"task":"shop","target":"bus","format_version":1}', "b": NEWER}
    assert claims("owners", entries, ["a", "c"]) == {"a": Claim("shop", "bus")}
    with pytest.raises(TailraceError, match="Upgrade"):
        claims("owners", entries, ["b"])
