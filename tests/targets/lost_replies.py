"""Tests of commits that are cut off inside the database's driver, for a suite whose `driver` is a `CuttingDriver`."""

import itertools
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

import tailrace
from tailrace.conformance.target_suite.by_url import UrlDriver
from tailrace.conformance.target_suite.model import Model
from tailrace.conformance.target_suite.rig import COLUMNS, insert
from tailrace.model.batch import Rows
from tailrace.model.destination import DELETED, VALID_FROM, VALID_TO, Evolution, Mode
from tailrace.model.errors import Transient
from tailrace.model.schema import BIGINT, TEXT, Column, TableName
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dbapi.session import DbapiSession
from tests.targets.outages import outage

_MARKS = {Mode.SOFT_DELETE: (DELETED,), Mode.HISTORY: (VALID_FROM, VALID_TO)}


class Network:
    def __init__(self):
        self._plan = threading.local()

    def lose(self, what, after=0):
        """The "request" or the "reply" of one of this thread's commits, or with None nothing."""
        self._plan.fates = [None] * after + [what]

    def delivers(self, commit):
        fates = getattr(self._plan, "fates", None)
        fate = fates.pop(0) if fates else None
        if fate != "request":
            commit()
        return fate is None


class CuttingDriver(UrlDriver):
    def __init__(self, url, network=None):
        self.url, self.network = url, network or Network()
        super().__init__(url)

    def outage(self, number, side):
        return outage(DbapiSession, ("run", "_insert", "commit"), number, side)


def _reopen(rig):
    rig.driver.network.lose(None)
    rig.checkpoint = rig.target.open(rig.owner, again=True)


def _cut_at_each_commit(rig, what, step):
    """Repeats the step, as the engine would, until it gets through or the target says that its cycle is in."""
    before = rig.checkpoint.cycle_id
    for after in itertools.count():
        rig.driver.network.lose(what, after)
        try:
            step()
        except Transient:
            _reopen(rig)
            if rig.checkpoint.cycle_id == before:
                continue
        assert after > 0
        return _reopen(rig)


class LostReplies:
    @pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "keyless"])
    @pytest.mark.parametrize("mode", list(Mode))
    def test_only_a_cycle_that_never_arrived_is_replayed(self, rig, mode, keyed):
        table, model = rig.create(rig.table(mode=mode, keyed=keyed)), Model(7, keyed, True, rig.driver.empty_text)
        for number, what in enumerate(["reply", "request", "request", "reply"], 1):
            changes = [model.step() for _ in range(15)]
            cycle = rig.begin()
            rig.write(cycle, table, changes)
            rig.driver.network.lose(what)
            with pytest.raises(Transient):
                rig.commit(cycle)
            cycle.abort()
            _reopen(rig)
            assert rig.checkpoint.cycle_id == number - (what == "request")
            if what == "request":
                rig.apply(table, *changes)
        if mode is Mode.CHANGES:
            logged = sorted(rig.stored(table, "_seq", *table.names, "_op").elements(), key=lambda row: int(row[0]))
            assert [row[1:] for row in logged] == model.log
        else:
            assert rig.stored(table, *table.names, *_MARKS.get(mode, ())) == model.expected(mode)

    @pytest.mark.parametrize("what", ["reply", "request"])
    def test_a_load_and_a_new_column_survive_a_cut_at_each_commit(self, rig, what):
        old = rig.table(keyed=False)
        new = replace(old, columns=(*COLUMNS, Column("plan", TEXT, id=4)))

        def load():
            evolution, loaded = Evolution(None, old), insert(id="2", body="two", n=None)
            if loader := rig.target.loader(evolution):
                rig.stack.callback(loader.discard)
                loader.write(Rows.from_tuples(old.names, [tuple(loaded.new.values())]), isolate=False)
                loader.finish()
            else:
                rig.target.evolve(evolution)
            cycle = rig.begin()
            try:
                cycle.join(loader, 0) if loader else rig.write(cycle, old, [loaded])
                rig.write(cycle, old, [insert(id="1", body="one", n=None)])
                rig.commit(cycle)
            except Transient:
                cycle.abort()
                if loader:
                    loader.discard()
                raise

        _cut_at_each_commit(rig, what, load)
        _cut_at_each_commit(rig, what, lambda: rig.target.evolve(Evolution(old, new, {"plan": "free"})))
        assert rig.stored(new) == Counter([("1", "one", None, "free"), ("2", "two", None, "free")])

    @pytest.mark.heavy
    def test_a_task_follows_its_source_through_a_lost_reply(self, driver, tmp_path, monkeypatch):
        """In history mode, where a replay would show."""

        def change(script):
            with closing(sqlite3.connect(tmp_path / "source.db")) as source:
                source.executescript(script)

        def commit(control, session, epoch, checkpoint, changed, record, rejected):
            if record and not lost:
                lost.append(record.id)
                driver.network.lose("reply")
            committing(control, session, epoch, checkpoint, changed, record, rejected)

        lost, committing = [], Control.commit
        task = {
            "name": "shop",
            "source": {"url": f"sqlite:///{tmp_path / 'source.db'}", "prepare": "auto"},
            "target": {"url": driver.url, "schema": "shop", "mode": "history"},
        }
        change("""CREATE TABLE "Order" (id INTEGER PRIMARY KEY, "select" TEXT);
                  INSERT INTO "Order" VALUES (1, 'a'), (2, 'b')""")
        tailrace.run(task, until_caught_up=True)
        monkeypatch.setattr(Control, "commit", commit)
        change("""UPDATE "Order" SET "select" = 'it''s' WHERE id = 1; DELETE FROM "Order" WHERE id = 2""")
        tailrace.run(task, until_caught_up=True)
        versions = driver.read(TableName("shop", "Order"), [Column("id", BIGINT), Column("select", TEXT)])
        assert lost and Counter(versions) == Counter([("1", "a"), ("1", "it's"), ("2", "b")])
        change("""ALTER TABLE "Order" ADD "Mixed Case" REAL; INSERT INTO "Order" VALUES (3, 'c', 0.1)""")
        tailrace.run(task, until_caught_up=True)
        assert tailrace.verify(task)["equal"]
