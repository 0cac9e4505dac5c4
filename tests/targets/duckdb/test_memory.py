"""What a large transaction has written does not stay in DuckDB's memory."""

from tailrace.conformance.target_suite.rig import insert
from tailrace.targets.duckdb import attachment, session

CACHED = "SELECT memory_usage_bytes FROM duckdb_memory() WHERE tag = 'BASE_TABLE'"
LIMIT = "SELECT current_setting('memory_limit')"


def test_written_blocks_are_dropped_unless_another_session_is_open(tmp_path, monkeypatch):
    monkeypatch.setattr(attachment, "_CACHE_KEPT", 1 << 20)
    file = attachment.attachment(tmp_path / "shop.duckdb", "700MB")
    with file.hold(write=True) as cursor:
        limit = cursor.execute(LIMIT).fetchall()
        cursor.execute(f"USE {attachment.ALIAS}; BEGIN; CREATE TABLE items (id bigint, noise ubigint)")
        cursor.execute("INSERT INTO items SELECT range, hash(range) FROM range(500000)")
        ((cached,),) = cursor.execute(CACHED).fetchall()
        assert cached > 2 << 20
        with file.hold(write=True):
            file.drop_cache()
        assert cursor.execute(CACHED).fetchall() == [(cached,)]

        file.drop_cache()

        assert cursor.execute(CACHED).fetchall()[0][0] < cached / 2
        assert cursor.execute(LIMIT).fetchall() == limit
        cursor.execute("COMMIT")
        assert cursor.execute("SELECT count(*) FROM items WHERE noise = hash(id)").fetchall() == [(500_000,)]
    file.release()


def test_a_cycle_drops_the_cache_only_once_it_has_appended_much(duck, monkeypatch):
    drops = []
    monkeypatch.setattr(session, "_CACHED_APPEND_BYTES", 100_000)
    monkeypatch.setattr(attachment.Attachment, "drop_cache", lambda file: drops.append(file))
    table = duck.create(duck.table())
    cycle = duck.begin()
    duck.write(cycle, table, [insert(id="1", body="x" * 60_000, n=None)])
    assert not drops
    duck.write(cycle, table, [insert(id="2", body="x" * 60_000, n=None)])
    assert len(drops) == 1
    duck.commit(cycle)
