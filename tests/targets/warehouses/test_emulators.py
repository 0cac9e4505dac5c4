"""Google's own client against bqemulator, as far as that goes. test_commands.py has fakesnow."""

import re
import secrets
from contextlib import closing

import pytest

from tailrace.conformance.target_suite.by_url import driver_for
from tailrace.conformance.targets import TargetConformance
from tailrace.model.schema import Kind, Type
from tailrace.targets.bigquery.jobs import Jobs
from tests.targets.warehouses.emulators import BqEmulator

BEYOND = {
    "evolving_twice|a_new_key|set_aside|a_purge.*history": "Its catalog does not follow ALTER TABLE.",
    "awkward_names": "It refuses a space in a table's name.",
    "respells|compared_by_the_kind": "It forgets a decimal's size.",
    "a_reload_replaces_it.history-keyed": "Its TO_JSON_STRING gives NULL for NULL, where BigQuery's gives 'null'.",
    "random_changes|arrives_once": "It takes some seconds for each cycle.",
}


@pytest.fixture(scope="module")
def bqemulator():
    with BqEmulator() as server:
        yield server


@pytest.fixture
def driver(bqemulator, monkeypatch):
    def submit(jobs, script, real=Jobs._submit, **options):
        """It has neither ASSERT nor @@row_count, so the fence reads the row that it has just updated."""
        fence = r"(UPDATE (\S+) SET .* WHERE (.*);\n)ASSERT @@row_count > 0 AS ('.*')"
        return real(jobs, re.sub(fence, r"\1SELECT IF(COUNT(*) > 0, 1, ERROR(\4)) FROM \2 WHERE \3", script), **options)

    monkeypatch.setattr(Jobs, "_submit", submit)
    # A project for each test, as its catalog goes on listing a table that was renamed.
    found = driver_for(f"bigquery://project-{secrets.token_hex(4)}", {"endpoint": bqemulator.endpoint})
    found.unfit = (Type(Kind.DATE), "1999-12-31", "infinity")  # It forgets a decimal's size.
    with closing(found.reader):
        yield found


@pytest.mark.soak
@pytest.mark.may_skip
class TestBqEmulator(TargetConformance):
    @pytest.fixture(autouse=True)
    def within_reach(self, request):
        for words, reason in BEYOND.items():
            if re.search(words, request.node.name):
                pytest.skip(reason)
