"""A cycle over two tables is cut at each of its writes in turn: by a crash, by a lost reply, by a second writer."""

import itertools
import json
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from tailrace.conformance.target_suite.rig import Rig, insert, update
from tailrace.model.checkpoint import Phase, Rejection, TableState
from tailrace.model.destination import Mode
from tailrace.model.errors import Fenced, Transient
from tailrace.model.purge import Erasure, Purge
from tests.servers.proxy import Proxy
from tests.targets.lake.readers import Lake

heavy, soak = pytest.mark.heavy, pytest.mark.soak
WRITES = ("create", "overwrite", "move", "copy", "remove")


class Counting:
    """A task whose cycle N adds row N to a mirror or a log, and to a keyless table, which would show a repeat."""

    def __init__(self, lake, stack):
        self.lake, self.stack = lake, stack
        self.rig = Rig(lake, stack)
        self.tables = [self.rig.create(self.rig.table(name, keyed=name == "keyed")) for name in ("keyed", "keyless")]

    def cycle(self, rig):
        number, cycle = rig.checkpoint.cycle_id + 1, rig.begin()
        try:
            for table in self.tables:
                changes = [insert(id=str(number), body="new", n=None)]
                if table.key and table.mode is Mode.MIRROR and number > 1:
                    changes.append(update(str(number - 1), body="old", n=None))
                assert rig.write(cycle, table, changes).unmatched == 0
            rig.commit(cycle)
        except BaseException:
            cycle.abort()
            raise

    def restart(self):
        self.rig = Rig(self.lake, self.stack)

    def assert_exact(self):
        last = self.rig.checkpoint.cycle_id
        for table in self.tables:
            assert self.rig.stored(table, "id") == Counter((str(number),) for number in range(1, last + 1))
        assert len([path for path in self.lake.store.listing("_tailrace") if "/cycles/" in path]) == last


def interrupt(folder, nth, before=None, after=None):
    """Calls `before` or `after` around the folder's nth write. The list that it returns is then no longer empty."""
    calls, happened = itertools.count(), []

    def wrap(method):
        def write(*arguments):
            if next(calls) != nth:
                return method(*arguments)
            happened.append(method.__name__)
            if before:
                before()
            result = method(*arguments)
            if after:
                after()
            return result

        return write

    for name in WRITES:
        setattr(folder, name, wrap(getattr(folder, name)))
    return happened


def fail():
    raise Transient("cut")


def leave_unfinished(rig, table, *changes):
    """The cycle is committed and published, but the journal does not say so, and the next start goes over it again."""
    journal = rig.target.journal
    append = journal.append
    journal.append = lambda checkpoint, work: append(checkpoint, work) if work.record else fail()
    with pytest.raises(Transient):
        rig.apply(table, *changes)


@pytest.fixture(
    params=[
        "local-parquet",
        pytest.param("local-delta", marks=heavy),
        pytest.param("local-iceberg", marks=soak),
        *(pytest.param(f"local-iceberg-{catalog}", marks=soak) for catalog in ("sql", "rest")),
        *(pytest.param(f"minio-{format_}", marks=soak) for format_ in ("parquet", "delta", "iceberg")),
    ]
)
def counting(request, make_lake, cleanup):
    task = Counting(make_lake(request.param), cleanup)
    task.cycle(task.rig)
    return task


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_cycle_cut_at_any_write_happens_once_or_not_at_all(counting, when):
    for nth in itertools.count():
        happened = interrupt(counting.rig.target.folder, nth, **{when: fail})
        with suppress(Transient):
            counting.cycle(counting.rig)
        counting.restart()
        counting.assert_exact()
        assert not [path for path in counting.lake.store.listing("_tailrace") if "/staging/" in path]
        if not happened:
            break
    assert nth >= 4


def test_a_writer_that_sleeps_at_any_write_through_a_takeover_does_no_harm(counting):
    def take_over():
        counting.restart()
        counting.cycle(counting.rig)

    for nth in itertools.count():
        sleeper = counting.rig
        happened = interrupt(sleeper.target.folder, nth, before=take_over)
        with suppress(Fenced, Transient):
            counting.cycle(sleeper)
        counting.assert_exact()
        if not happened:
            break
        with pytest.raises(Fenced):
            sleeper.target.open(sleeper.owner, again=True)
    assert nth >= 4


def test_a_writer_that_outsleeps_the_journal_is_still_fenced(store, cleanup):
    counting = Counting(Lake(store, "json"), cleanup)
    sleeper = counting.rig
    counting.restart()
    for _ in range(12):
        counting.cycle(counting.rig)
    assert not [path for path in store.listing() if path.endswith(f"{sleeper.target.journal.last.number + 1:020}.json")]
    with pytest.raises(Fenced):
        counting.cycle(sleeper)
    counting.restart()
    counting.assert_exact()


def test_a_cycle_whose_staged_files_were_deleted_does_not_commit(store, cleanup, tmp_path):
    rig = Rig(Lake(store, "json"), cleanup)
    rig.write(cycle := rig.begin(), rig.table(), [insert(id="1", body=None, n=None)])
    cycle.finish()
    (staged,) = tmp_path.glob("lake/_tailrace/*/*/staging/*")
    staged.unlink()
    with pytest.raises(Transient):
        rig.commit(cycle)
    assert rig.peek().cycle_id == 0


def test_a_start_removes_the_draft_that_a_killed_load_left(store, cleanup, tmp_path, monkeypatch):
    rig = Rig(Lake(store, "json"), cleanup)
    with monkeypatch.context() as killed:
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        rig.target.load_folder().create("1-rows", b"personal")
    (draft,) = tmp_path.glob("lake/_tailrace/*/*/loads/.*")
    rig.target.open(rig.owner, again=True)
    assert draft.exists()
    Rig(rig.driver, cleanup)
    assert not list(draft.parent.iterdir())


def test_a_start_removes_the_draft_that_a_killed_commit_left(store, cleanup, tmp_path, monkeypatch):
    rig = Rig(Lake(store, "json"), cleanup)
    with monkeypatch.context() as killed:
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        rig.commit(rig.begin())
    drafts = list(tmp_path.glob("lake/_tailrace/*/*/journal/.*"))
    assert drafts
    Rig(rig.driver, cleanup)
    assert not any(draft.exists() for draft in drafts)


def test_a_purge_removes_the_draft_that_a_killed_purge_left(store, cleanup, tmp_path, monkeypatch):
    rig = Rig(Lake(store, "json"), cleanup)
    table = rig.create(rig.table())
    rig.commit(rig.begin(), [Rejection(str(table.name), {"id": "3"}, "id", "why", {"body": "secret", "n": "7777"})])

    def purge(*columns):
        erasures = tuple(Erasure(column, frozenset({column}), rig.checkpoint.cycle_id) for column in columns)
        rig.target.purge(Purge(table, erasures))

    def files_with(text):
        return [path for path in tmp_path.glob("lake/tailrace/tailrace_exceptions/*") if text in path.read_text()]

    with monkeypatch.context() as killed:
        killed.setattr("pathlib.Path.replace", lambda *_: None)
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        purge("n")
    assert len(files_with("secret")) == 2
    purge("n", "body")
    assert not files_with("secret")


def test_a_table_whose_files_were_deleted_after_their_commit_is_loaded_again(store, cleanup, tmp_path):
    counting = Counting(Lake(store, "json"), cleanup)
    rig, states = counting.rig, {t.name.name: TableState(Phase.STREAMING, destination=t) for t in counting.tables}
    rig.checkpoint = replace(rig.checkpoint, tables=states)
    interrupt(rig.target.folder, 1, after=fail)
    with pytest.raises(Transient):
        counting.cycle(rig)
    (staged,) = tmp_path.glob("lake/_tailrace/*/*/staging/*")
    staged.unlink()
    counting.restart()
    phases = {name: state.phase for name, state in counting.rig.checkpoint.tables.items()}
    assert phases == {"keyed": Phase.STREAMING, "keyless": Phase.LOADING}
    manifest = json.loads(store.read("_tailrace/conformance/default/cycles/000000000001.json"))
    assert [file["path"] for file in manifest["files"]] == store.listing("shop/keyed") == store.listing("shop")


def test_a_cycle_that_its_reader_has_taken_away_does_not_come_back(store, cleanup, tmp_path):
    rig = Rig(Lake(store, "json"), cleanup)
    rig.checkpoint = replace(rig.checkpoint, tables={"items": TableState(Phase.STREAMING, destination=rig.table())})
    rig.apply(rig.table(), insert(id="1", body=None, n=None))
    for path in rig.driver.footprint():
        (tmp_path / "lake" / path).unlink()
    rig.begin().commit(rig.checkpoint, (), rig.record(1), ())
    assert (Rig(rig.driver, cleanup).checkpoint, rig.driver.footprint()) == (rig.checkpoint, [])


@heavy
@pytest.mark.parametrize("format_", ["parquet", "delta", "iceberg"])
def test_replies_that_s3_sent_are_lost(make_store, minio, format_):
    store = make_store("minio")
    commits = {"parquet": "shop/keyless/0", "delta": "shop/keyless/_delta_log/", "iceberg": "shop/keyless/metadata/v"}
    with Proxy(minio.port) as proxy, ExitStack() as stack:
        counting = Counting(Lake(store, format_, **minio.options(proxy.port)), stack)
        for path in ("_tailrace/conformance/default/journal/", commits[format_]):
            proxy.swallow_commit_reply(f"PUT /{store.root}/{path}".encode(), b"HTTP/1.1 200")
            with suppress(Transient):
                counting.cycle(counting.rig)
            assert proxy.tripped.is_set()
            counting.restart()
            counting.assert_exact()
        assert counting.rig.checkpoint.cycle_id == 2
