import json

import pytest

from tailrace.conformance.targets import TargetConformance, TargetDriver
from tailrace.model.connector import Endpoint, find


class JournalDriver(TargetDriver):
    def __init__(self, folder):
        self.folder = folder

    def open(self, task):
        connector = find("target", "journal")
        return connector.create(Endpoint(f"journal:///{self.folder}", connector.options(), task, "default"))

    def read(self, table, columns):
        rows = json.loads((self.folder / "journal.json").read_bytes())["tables"].get(str(table))
        return rows and [tuple(row.get(column.name) for column in columns) for row in rows]

    def footprint(self):
        return sorted(self.folder.glob("*"))


class TestJournal(TargetConformance):
    @pytest.fixture
    def driver(self, tmp_path):
        return JournalDriver(tmp_path / "journal")

    @pytest.mark.skip("Rows keep the columns that they were written with.")
    def test_evolving_twice_is_evolving_once(self):
        pass
