"""The obligations of a source, as tests. Subclass `SourceConformance` and give it a `driver` fixture:

class TestMine(SourceConformance):
    @pytest.fixture
    def driver(self, database):
        return MyDriver(database)
"""

import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from itertools import count

import pytest

from tailrace.conformance.source_suite.driver import Capability, SourceDriver, Writer
from tailrace.conformance.source_suite.follower import (
    Change,
    load,
    needs,
    publish,
    replay,
    suite_name,
    table_named,
    tuples,
    within,
)
from tailrace.conformance.source_suite.rig import Rig
from tailrace.conformance.source_suite.scopes import ScopeConformance
from tailrace.conformance.source_suite.threads import ThreadConformance
from tailrace.model.batch import Op
from tailrace.model.checkpoint import from_json, to_json
from tailrace.model.errors import Gap, Stale, TailraceError
from tailrace.model.position import Position
from tailrace.model.schema import Table
from tailrace.model.source import CHUNK_BYTES

__all__ = ["Capability", "SourceConformance", "SourceDriver", "Writer"]


class _Rollback(Exception):
    pass


def _ids(changes: list[Change]) -> list[int]:
    return [int(next(iter((change.new or change.old).values())) or 0) for change in changes]


def _blank(rig: Rig) -> str:
    return "" if rig.driver.empty_text else "-"


def _resumed(rig: Rig, changes: list[Change], expected: list[int]) -> bool:
    return set(expected) <= set(_ids(changes)) if rig.driver.repeats else _ids(changes) == expected


class SourceConformance(ScopeConformance, ThreadConformance):
    @pytest.fixture
    def rig(self, driver: SourceDriver) -> Iterator[Rig]:
        with ExitStack() as stack:
            yield Rig(driver, stack)

    def test_tables_are_the_users_own_and_read_alike_until_altered(self, rig: Rig) -> None:
        rig.insert(1)
        assert sorted(map(suite_name, rig.source.tables())) == ["items", "others"]
        assert [name.lower() for name in rig.items.layout] == ["id", "body"]
        assert rig.items.key == rig.items.primary_key == rig.items.layout[:1]
        assert publish(rig.open("conformance"), "items") == [rig.items]
        assert from_json(Table, to_json(rig.items)) == rig.items

    def test_identity_is_that_of_the_database(self, rig: Rig) -> None:
        before = rig.source.identity()
        rig.insert(1)
        rig.source.start_afresh()
        assert before == rig.open("another").identity() != ""

    def test_check_only_reads(self, driver: SourceDriver) -> None:
        driver.create("items")
        before = driver.footprint()
        with closing(driver.open("conformance")) as source:
            identity = source.identity()
            assert not [p for p in source.check(needs(source, "items")) if not (p.warning or p.automatic)]
            source.check(needs(source, "items", whole_before="a test asks"))
            assert driver.footprint() == before
            publish(source, "items")
            assert source.identity() == identity

    def test_changes_come_in_order_with_their_images(self, rig: Rig) -> None:
        rig.require(Capability.EVERY_CHANGE)
        began = time.time()
        rig.insert(1, 2)
        with rig.driver.begin() as writer:
            writer.update("items", 1, (1, None))
            writer.update("items", 2, (3, _blank(rig)))
            writer.delete("items", 1)
        follower = rig.follow()
        key = rig.items.key[0]
        changes = follower.catch_up()
        assert [tuple(change.new.values()) for change in changes[:2]] == [("1", "x"), ("2", "x")]
        assert rig.items.inexact or [change.op for change in changes[:2]] == [Op.INSERT, Op.INSERT]
        assert [(c.op, c.old.get(key), tuple(c.new.values())) for c in changes[2:]] == [
            (Op.UPDATE, "1", ("1", None)),
            (Op.UPDATE, "2", ("3", _blank(rig))),
            (Op.DELETE, "1", ()),
        ]
        assert all(began - 60 < change.time / 1e6 < time.time() + 60 for change in changes)
        described = {(b.table, b.layout, b.signature) for chunk in follower.chunks for b in chunk.batches}
        assert described == {(rig.items.id, rig.items.layout, rig.items.signature)}

    def test_changes_add_up_to_the_table(self, rig: Rig) -> None:
        follower = rig.follow()
        rig.insert(1, 2, 3)
        follower.catch_up()
        with rig.driver.begin() as writer:
            writer.update("items", 1, (1, None))
            writer.update("items", 2, (4 if rig.driver.sees_deletes else 2, _blank(rig)))
            if rig.driver.sees_deletes:
                writer.delete("items", 3)
        follower.catch_up()
        rest = [("4", _blank(rig))] if rig.driver.sees_deletes else [("2", _blank(rig)), ("3", "x")]
        assert replay(rig.items, Counter(), follower.changes) == rig.rows(rig.items) == Counter([("1", None), *rest])

    def test_whole_before_images_are_given_when_needed_or_refused(self, rig: Rig) -> None:
        if not rig.has(Capability.WHOLE_BEFORE):
            problems = rig.source.prepare(needs(rig.source, "items", whole_before="a test asks"), alter=True)
            assert [problem.table for problem in problems if not problem.warning] == [str(rig.items.name)]
            return
        rig.require(Capability.EVERY_CHANGE)
        (items,) = publish(rig.source, "items", whole_before="a test asks")
        rig.insert(1)
        with rig.driver.begin() as writer:
            writer.update("items", 1, (1, "y"))
            writer.delete("items", 1)
        assert items.whole_before
        assert [tuple(change.old.values()) for change in rig.follow().catch_up()] == [(), ("1", "x"), ("1", "y")]

    def test_a_transaction_is_marked_between_the_heads_around_it(self, rig: Rig) -> None:
        publish(rig.source, "items", "others")
        follower = rig.follow()
        for id_ in range(20):  # Enough for a counter to gain a digit.
            before = rig.source.head()
            with rig.driver.begin() as writer:
                writer.insert("items", [(id_, "x")])
                writer.insert("others", [(id_, "x")])
            after = rig.source.head()
            first, second = sorted(change.mark for change in follower.catch_up(after))
            assert before.mark < first <= second <= after.mark
            assert first == second or not rig.shared_marks

    def test_no_position_falls_inside_a_transaction(self, rig: Rig) -> None:
        rig.require(Capability.TRANSACTIONS)
        ids = count(0, 2)

        def write() -> None:
            id_ = next(ids)
            with rig.driver.begin() as writer:
                writer.insert("items", [(id_, "x")])
                time.sleep(0.002)
                writer.insert("items", [(id_ + 1, "x")])

        finish = rig.meanwhile(write)
        follower = rig.follow()
        heads = []
        while len(follower.changes) < 40:
            heads.append(rig.source.head())
            follower.read()
        finish()
        follower.catch_up()
        for position in (*heads, *(chunk.position for chunk in follower.chunks if chunk.position)):
            assert sum(change.mark <= position.mark for change in follower.changes) % 2 == 0

    def test_order_is_that_of_commits(self, rig: Rig) -> None:
        rig.require(Capability.CONCURRENT_WRITERS)
        follower = rig.follow()
        with rig.driver.begin() as slow:
            slow.insert("items", [(1, "x")])
            rig.insert(2)
            assert _ids(follower.catch_up()) == [2]
            between = follower.position
            follower.stream.release(between)
        assert _ids(follower.catch_up()) == [1]
        follower.close()
        assert _resumed(rig, rig.follow(between).catch_up(), [1])

    def test_only_what_is_committed_comes(self, rig: Rig) -> None:
        rig.require(Capability.TRANSACTIONS)
        follower = rig.follow()
        with suppress(_Rollback), rig.driver.begin() as writer:
            writer.insert("items", [(1, "x")])
            assert follower.catch_up() == []
            raise _Rollback
        rig.insert(2)
        assert _ids(follower.catch_up()) == [2]

    def test_a_large_transaction_comes_in_bounded_chunks(self, rig: Rig) -> None:
        body = random.Random(1).randbytes(min(25_000, rig.driver.longest_text // 2)).hex()
        ids = range(1, 4 * CHUNK_BYTES // len(body))
        rig.insert(0)
        with rig.driver.begin() as writer:
            writer.insert("items", [(id_, body) for id_ in ids])
        follower = rig.follow()
        changes = follower.catch_up()
        assert _ids(changes) == [0, *ids]
        assert len({change.mark for change in changes[1:]}) == 1 or not rig.shared_marks
        assert max(sum(batch.nbytes for batch in chunk.batches) for chunk in follower.chunks) < 3 * CHUNK_BYTES

    def test_truncate_keeps_its_place(self, rig: Rig) -> None:
        rig.require(Capability.TRUNCATE)
        rig.insert(1, 2)
        with rig.driver.begin() as writer:
            writer.truncate("items")
        rig.insert(2, 3)
        assert replay(rig.items, Counter(), rig.follow().catch_up()) == Counter([("2", "x"), ("3", "x")])

    def test_a_keyless_table_is_a_multiset(self, rig: Rig) -> None:
        rig.require(Capability.KEYLESS_TABLES)
        rig.driver.create("bag", keyed=False)
        (bag,) = publish(rig.source, "bag")
        rig.insert(1, 1, 2, 2, 3, table="bag")
        with rig.driver.begin() as writer:
            writer.update("bag", 1, (4, None))
            writer.delete("bag", 2)
        assert bag.whole_before and not bag.key
        assert replay(bag, Counter(), rig.follow().catch_up()) == rig.rows(bag) == {("4", None): 2, ("3", "x"): 1}

    def test_another_process_resumes_after_a_position(self, rig: Rig) -> None:
        follower = rig.follow()
        positions = []
        for id_ in (1, 2, 3):
            rig.insert(id_)
            follower.catch_up()
            positions.append(follower.position)
        follower.close()
        paired = Position(positions[1].mark, positions[0].resume)
        for after, expected in ((positions[0], [2, 3]), (paired, [3]), (positions[2], []), (rig.start, [1, 2, 3])):
            with closing(rig.follow(after, rig.open("conformance"))) as again:
                assert _resumed(rig, again.catch_up(), expected)

    def test_release_keeps_what_is_later_and_never_skips(self, rig: Rig) -> None:
        follower = rig.follow()
        rig.insert(1)
        follower.catch_up()
        released = follower.position
        rig.insert(2)
        follower.catch_up()
        follower.stream.release(released)
        follower.read()
        follower.close()
        with closing(rig.follow(released)) as again:
            assert _resumed(rig, again.catch_up(), [2])
        with suppress(Gap):
            assert _ids(rig.follow().catch_up()) == [1, 2]

    def test_tasks_share_nothing(self, rig: Rig) -> None:
        other = rig.open("another")
        publish(other, "items")
        other.start_afresh()
        follower = rig.follow(other.head(), other)
        rig.insert(1)
        assert _ids(follower.catch_up()) == [1]
        follower.stream.release(follower.position)
        follower.close()
        other.drop()
        rig.insert(2)
        assert table_named(rig.source, "items") == rig.items
        assert _ids(rig.follow().catch_up()) == [1, 2]

    def test_prepare_changes_what_an_open_stream_carries(self, rig: Rig) -> None:
        follower = rig.follow()
        rig.insert(1, table="others")
        rig.insert(2)
        assert _ids(follower.catch_up()) == [2]
        publish(rig.source, "others")
        rig.insert(3, table="others")
        rig.insert(4)
        assert _ids(follower.catch_up()) in ([[3], [1, 3]] if rig.driver.repeats else [[3]])

    def test_prepare_waits_for_an_open_writer_without_blocking(self, rig: Rig) -> None:
        rig.require(Capability.TRANSACTIONS)
        follower = rig.follow()
        with rig.driver.begin() as writer:
            writer.insert("others", [(1, "x")])
            problems = within(5, lambda: rig.source.prepare(needs(rig.source, "items", "others"), alter=True))
            assert all(problem.waiting or problem.warning for problem in problems)
            writer.insert("others", [(2, "x")])
        assert any(problem.waiting for problem in problems) or 2 in _ids(follower.catch_up())
        publish(rig.source, "items", "others")
        rig.insert(3, table="others")
        assert _ids(follower.catch_up())[-1] == 3

    def test_an_idle_stream_answers_and_advances(self, rig: Rig) -> None:
        follower = rig.follow()
        for _ in range(2):
            within(3, follower.read)
        assert not any(chunk.batches for chunk in follower.chunks)
        rig.insert(1, table="others")
        assert follower.catch_up(rig.snapshot().position) == []
        assert follower.catch_up(rig.source.head()) == []

    def test_a_snapshot_and_later_changes_add_up_under_writes(self, rig: Rig) -> None:
        ids = count(1)

        def write() -> None:
            id_ = next(ids)
            with rig.driver.begin() as writer:
                writer.insert("items", [(id_, "x")])
                writer.update("items", 0, (0, str(id_)))
                if rig.driver.sees_deletes:
                    writer.delete("items", id_ - 5 or -1)

        rig.insert(0)
        finish = rig.meanwhile(write)
        follower = rig.follow()
        snapshots = []
        for _ in range(4):
            while not follower.catch_up():
                time.sleep(0.005)
            snapshots.append(rig.snapshot())
        loads = [load(snapshot, rig.items) for snapshot in snapshots]
        finish()
        follower.catch_up()
        final = rig.rows(rig.items)
        for snapshot, rows in zip(snapshots, loads, strict=True):
            mark = snapshot.position.mark
            assert replay(rig.items, rows, (c for c in follower.changes if c.mark > mark)) == final
            if rig.has(Capability.EXACT_SNAPSHOTS):
                assert replay(rig.items, Counter(), (c for c in follower.changes if c.mark <= mark)) == rows

    def test_parts_run_in_parallel_and_again(self, rig: Rig) -> None:
        rig.insert(*range(1000))
        key = rig.items.key
        parts = [*rig.snapshot().parts(rig.items, key)] * 3
        with ThreadPoolExecutor(3) as pool:
            pieces = [rows for part in pool.map(lambda part: list(part()), parts) for rows in part]
        assert {tuple(rows.cells) for rows in pieces} == {key}
        assert Counter(row for rows in pieces for row in tuples(rows, key)) == {(str(i),): 3 for i in range(1000)}

    def test_an_altered_table_reads_as_it_was_or_is_stale(self, rig: Rig) -> None:
        rig.require(Capability.ALTER)
        rig.insert(1, table="others")
        others = table_named(rig.source, "others")
        snapshot = rig.snapshot()
        rig.driver.drop_column("others", "body")
        assert table_named(rig.source, "others") != others
        with suppress(Stale):
            assert load(snapshot, others) == {("1", "x"): 1}
        with pytest.raises(Stale):
            load(rig.snapshot(), others)

    def test_load_and_stream_spell_alike(self, rig: Rig) -> None:
        rig.driver.create_samples("samples")
        (samples,) = publish(rig.source, "samples")
        expected = Counter(rig.driver.insert_samples("samples"))
        assert rig.rows(samples) == expected
        assert replay(samples, Counter(), rig.follow().catch_up()) == expected

    def test_a_lost_log_is_a_gap_until_started_afresh(self, rig: Rig) -> None:
        rig.require(Capability.LOSE_LOG)
        rig.insert(1)
        rig.driver.lose_log()
        rig.insert(2)
        publish(rig.source, "items")
        with pytest.raises(Gap), closing(rig.follow()) as follower:
            follower.catch_up()
        rig.source.start_afresh()
        with pytest.raises(Gap), closing(rig.follow()) as follower:
            follower.catch_up()
        follower = rig.follow(rig.source.head())
        rig.insert(3)
        assert _ids(follower.catch_up()) == [3]

    def test_locate_finds_a_position_or_refuses(self, rig: Rig) -> None:
        rig.insert(1)
        head = rig.source.head()
        rig.insert(2)
        with pytest.raises(TailraceError):
            rig.source.locate("nonsense" if rig.has(Capability.LOCATE_POSITION) else head.mark, [rig.items], None)
        if rig.has(Capability.LOCATE_POSITION):
            assert _ids(rig.follow(rig.source.locate(head.mark, [rig.items], None)).catch_up()) == [2]
        if rig.has(Capability.LOCATE_POSITION) and rig.has(Capability.FOOTPRINT):
            with pytest.raises(TailraceError, match=r"(?i)others"):
                rig.source.locate(head.mark, [table_named(rig.source, "others")], None)

    def test_locate_finds_a_time_or_refuses(self, rig: Rig) -> None:
        rig.insert(1)
        time.sleep(rig.driver.tick)
        moment = datetime.now(UTC)
        time.sleep(rig.driver.tick)
        rig.insert(2)
        with pytest.raises(TailraceError):
            rig.source.locate(
                moment.replace(2001, 1, 1) if rig.has(Capability.LOCATE_TIME) else moment, [rig.items], None
            )
        if rig.has(Capability.LOCATE_TIME):
            assert _ids(rig.follow(rig.source.locate(moment, [rig.items], None)).catch_up()) == [2]

    def test_drop_removes_what_was_made_and_keeps_the_rows(self, rig: Rig) -> None:
        rig.insert(1)
        assert (rig.driver.footprint() != rig.untouched) == rig.has(Capability.FOOTPRINT)
        assert rig.source.drop() or not rig.has(Capability.FOOTPRINT)
        assert rig.driver.footprint() == rig.untouched
        assert rig.source.drop() == []
        rig.insert(2)
        assert rig.rows(table_named(rig.source, "items")) == {("1", "x"): 1, ("2", "x"): 1}
