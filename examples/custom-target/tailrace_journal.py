"""A target for journal:///folder, which keeps every change as JSON in one file.

One atomic rename stores a cycle's rows with its position, which is all that exactly once takes. The file is written
whole each time, so this suits an example and nothing large.
"""

import json
import os
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

from filelock import FileLock

from tailrace.model.changelog import change_rows
from tailrace.model.checkpoint import Checkpoint, CycleRecord, from_json, require_readable, to_json
from tailrace.model.connector import Connector
from tailrace.model.destination import Mode
from tailrace.model.errors import Fenced, Problem
from tailrace.model.target import Cycle, Occupancy, Target, Written

CONNECTOR = Connector(
    title="Journal",
    factory="tailrace_journal:Journal",
    method="one JSON file, replaced by each cycle",
    guarantee="exactly once: rows and position in one rename",
    tested_against="real files",
)


class Journal(Target):
    modes = (Mode.CHANGES,)
    comparable = fills_missing = False

    def __init__(self, endpoint):
        self._path, self._name = endpoint.path() / "journal.json", f"{endpoint.task}/{endpoint.name}"
        self._epoch = None

    def _read(self):
        """The whole journal, and this task's part of it."""
        journal = json.loads(self._path.read_bytes()) if self._path.exists() else {"tables": {}, "tasks": {}}
        new = {"epoch": 0, "owner": None, "checkpoint": to_json(Checkpoint()), "cycles": {}}
        return journal, journal["tasks"].setdefault(self._name, new)

    @contextmanager
    def changing(self, fenced=True):
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_suffix(".lock")):
            journal, task = self._read()
            if fenced and task["epoch"] != self._epoch:
                raise Fenced
            yield journal["tables"], task
            with self._path.with_suffix(".draft").open("w", encoding="utf-8") as draft:
                json.dump(journal, draft)
                draft.flush()
                os.fsync(draft.fileno())
            self._path.with_suffix(".draft").replace(self._path)
            folder = os.open(self._path.parent, os.O_RDONLY)
            os.fsync(folder)  # The source's log is released on our commits, so the rename must be on disk.
            os.close(folder)

    def check(self, tables):
        folder = next(folder for folder in self._path.resolve().parents if folder.exists())
        return [] if os.access(folder, os.W_OK) else [Problem(f"Cannot write in {folder}.", "Choose another folder.")]

    def occupancy(self, tables):
        journal, _ = self._read()
        owners = {
            state.destination.name: name.partition("/")[0]
            for name, task in journal["tasks"].items()
            for state in from_json(Checkpoint, task["checkpoint"]).tables.values()
            if state.destination and name != self._name
        }
        return {t.name: Occupancy(bool(journal["tables"].get(str(t.name))), owners.get(t.name)) for t in tables}

    def peek(self):
        checkpoint = from_json(Checkpoint, self._read()[1]["checkpoint"])
        require_readable(checkpoint.format_version)
        return checkpoint

    def open(self, owner, again):
        with self.changing(fenced=False) as (_, task):
            checkpoint = self.peek()
            if again and task["owner"] != owner:
                raise Fenced
            task.update(epoch=task["epoch"] + 1, owner=owner)
        self._epoch = task["epoch"]
        return checkpoint

    def evolve(self, evolution):
        """Rows keep the columns that they were written with."""
        with self.changing() as (tables, _):
            tables.setdefault(str(evolution.new.name), [])

    def begin(self, cycle_id):
        return JournalCycle(self, cycle_id)

    def cycles(self, limit, through=None, pending=False):
        records = (from_json(CycleRecord, text) for text in self._read()[1]["cycles"].values())
        wanted = (
            r for r in records if (through is None or r.id <= through) and not (pending and r.pending_step is None)
        )
        return sorted(wanted, key=lambda record: -record.id)[:limit]

    def forget(self):
        if (last := self.peek()) != Checkpoint():
            with self.changing(fenced=False) as (_, task):
                task["checkpoint"] = to_json(Checkpoint(cycle_id=last.cycle_id, next_seq=last.next_seq))
                task["epoch"] += 1

    def close(self):
        pass


class JournalCycle(Cycle):
    def __init__(self, journal, cycle_id):
        self._journal, self._id, self._rows = journal, cycle_id, defaultdict(list)

    def write(self, table, batch, care):
        batch = replace(batch, new=batch.new.filled_from(batch.old, table.names))
        rows = change_rows(batch, table.key, table.names, self._id, care.first_seq)
        if table.cycle_column:
            rows = rows.with_constants({table.cycle_column: str(self._id)})
        self._rows[str(table.name)] += rows.to_arrow(list(rows.cells)).to_pylist()
        return Written(len(rows))

    def commit(self, checkpoint, changed, record, rejected):
        with self._journal.changing() as (tables, task):
            for name, rows in self._rows.items():
                tables[name] += rows
            task["checkpoint"] = to_json(checkpoint)
            if record:
                task["cycles"][str(record.id)] = to_json(record)

    def abort(self):
        self._rows.clear()
