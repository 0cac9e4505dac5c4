"""The part of the suite for targets that concerns lost replies and replays."""

import itertools
from collections import Counter
from collections.abc import Sequence

import pytest

from tailrace.conformance.target_suite.rig import Change, Rig, insert
from tailrace.model.batch import Op
from tailrace.model.destination import Destination, Mode
from tailrace.model.errors import Transient

_ONE = insert(id="1", body="one", n="1")


def _require_moves(rig: Rig, tables: Sequence[Destination], moves: int) -> None:
    """The tables hold the one row, whose key has been moved so many times."""
    for table in tables:
        if table.mode is Mode.MIRROR:
            assert rig.stored(table) == Counter([(str(moves + 1), "one", str(moves or 1))])
        elif table.mode is Mode.HISTORY:
            assert rig.stored(table, "id", "body") == Counter((str(n + 1), "one") for n in range(moves + 1))
        else:
            assert rig.stored(table, "_op") == Counter({("insert",): 1, ("update_before",): moves, ("update",): moves})


class RecoveryConformance:
    def test_a_cycle_in_doubt_is_settled_by_opening_again(self, rig: Rig) -> None:
        """Without a key, so that a row which arrives twice shows."""
        table = rig.create(rig.table(keyed=False))
        start = rig.checkpoint
        for commits in (False, True):
            rig.checkpoint = start
            cycle = rig.begin()
            rig.write(cycle, table, [_ONE])
            if commits:
                rig.commit(cycle)
            # The engine cannot tell a lost reply from a lost request.
            cycle.abort()
            assert rig.target.open(rig.owner, again=True) == (rig.checkpoint if commits else start)
        assert rig.stored(table) == Counter([("1", "one", "1")])

    @pytest.mark.parametrize("side", ["before", "after"])
    def test_a_cycle_cut_at_any_statement_arrives_once(self, rig: Rig, side: str) -> None:
        """Each mode is harmed by another kind of replay: a moved key, an ended version, an appended row."""
        driver = rig.driver
        driver.outage(0, side)
        modes = [mode for mode in (Mode.MIRROR, Mode.HISTORY, Mode.CHANGES) if mode in rig.target.modes]
        tables = [rig.create(rig.table(mode.value, mode)) for mode in modes]

        def cycle(rig: Rig, step: int) -> None:
            moved = Change(Op.UPDATE, {"id": str(step)}, {"id": str(step + 1), "n": str(step)}, second=step + 1)
            cycle = rig.begin()
            try:
                for table in tables:
                    rig.write(cycle, table, [moved if step else _ONE])
                rig.commit(cycle)
            except Transient:
                cycle.abort()
                raise

        cycle(rig, 0)
        tidy = driver.leftovers()
        for step in itertools.count(1):
            with driver.outage(step - 1, side) as begun:
                cycle(rig, step)
            rig = Rig(driver, rig.stack)
            arrived = rig.checkpoint.cycle_id == step + 1
            if not arrived:
                # Where a commit does not span tables, only the mirror is sure to show no part of it.
                _require_moves(rig, [t for t in tables if driver.atomic or t.mode is Mode.MIRROR], step - 1)
                cycle(rig, step)
            _require_moves(rig, tables, step)
            assert [record.id for record in rig.target.cycles(99)] == list(range(step + 1, 0, -1))
            assert driver.leftovers() == tidy
            if not begun:
                break
        assert step > 5
