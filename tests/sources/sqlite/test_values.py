import itertools
import random
import struct
from contextlib import suppress

import pytest

from tailrace.formats.typed import to_arrow
from tailrace.model.batch import Rows
from tailrace.model.errors import TableError
from tailrace.model.schema import TEXT
from tailrace.sources.sqlite.values import spell


@pytest.mark.parametrize(
    ("declared", "written", "spelled"),
    [
        ("INT", "'abc'", "abc"),
        ("INT", "''", ""),
        ("INT", "1.5", "1.5"),
        ("INT", "1e-5", "0.00001"),
        ("INT", "x'01'", r"\x01"),
        ("REAL", "'1,5'", "1,5"),
        ("REAL", "9e999", "Infinity"),
        ("BOOLEAN", "2", "2"),
        ("DECIMAL(4,2)", "123456", "123456.00"),
        ("DECIMAL(4,2)", "'n/a'", "n/a"),
        ("DECIMAL", "9007199254740993", "9007199254740993"),
        ("BLOB", "'abc'", "abc"),
        ("TEXT", "x'00ff'", r"\x00ff"),
        ("TEXT", "CAST(x'610062' AS TEXT)", "a\0b"),
        ("DATE", "'today'", "today"),
        ("TIMESTAMP", "1893456000", "1893456000"),
    ],
)
def test_a_value_keeps_its_exact_text(app, declared, written, spelled):
    app.start(f"CREATE TABLE t (v {declared})")
    app.sql(f"INSERT INTO t VALUES ({written})")
    assert app.assert_equal() == {(spelled,): 1}


@pytest.mark.parametrize(
    ("declared", "written", "spelled"),
    [
        ("INT", "'0x10'", "0x10"),
        ("INT", "'1_000'", "1_000"),
        ("REAL", "'NaN'", "NaN"),
        ("BOOLEAN", "'yes'", "yes"),
        ("DECIMAL(10,2)", "1.005", "1.005"),
        ("BLOB", r"'\x00'", r"\x00"),
    ],
)
def test_a_value_that_a_target_would_alter_is_refused_until_taken_as_text(app, declared, written, spelled):
    app.start(f"CREATE TABLE t (v {declared})")
    app.sql(f"INSERT INTO t VALUES ({written})")
    assert app.changes() == [("STALE",)]
    with pytest.raises(TableError, match=r"as_text: \[t\.v\]"):
        app.rows()
    app.source = app.open(as_text="T.*")
    app.start()
    app.sql("INSERT INTO t SELECT * FROM t")
    assert app.table.columns[0].type == TEXT
    assert app.assert_equal() == {(spelled,): 2}


@pytest.mark.parametrize("declared", ["INT", "REAL", "DECIMAL(9,2)", "BOOLEAN"])
def test_no_target_reads_stray_text_as_a_value(app, target, declared):
    pieces = ["", *"01.-+_eExbty \t\v\0", "inf", "nan", "()"]
    app.script(f"CREATE TABLE t (v {declared}); BEGIN")
    app.connection.executemany("INSERT INTO t VALUES (?)", {("".join(p),) for p in itertools.product(pieces, repeat=3)})
    app.sql("COMMIT")
    columns, texts = app.now().columns, []
    for (text,) in app.sql("SELECT v FROM t WHERE typeof(v) = 'text'"):
        with suppress(TableError):
            texts += spell("t", columns, [[text]], 1).column("v").to_pylist()
    typed = to_arrow(Rows.from_tuples(["v"], list(zip(texts))), columns).table["v"].to_pylist()
    assert len(texts) > 1000
    assert [text for text, value in zip(texts, typed, strict=True) if value is not None] == []
    target.sql(f"""CREATE FUNCTION fits(v text) RETURNS bool LANGUAGE plpgsql AS
                   'BEGIN PERFORM v::{declared}; RETURN true; EXCEPTION WHEN data_exception THEN RETURN false; END'""")
    assert target.sql("SELECT v FROM unnest(%s::text[]) v WHERE fits(v)", [[t for t in texts if "\0" not in t]]) == []


def test_text_that_is_not_utf8_is_refused_by_name(app):
    app.start("CREATE TABLE t (v TEXT)")
    app.sql("INSERT INTO t VALUES (CAST(x'ff' AS TEXT))")
    assert app.changes() == [("STALE",)]
    with pytest.raises(TableError, match=r"t\.v holds text that is not UTF-8"):
        app.rows()


def test_floats_keep_every_bit(app):
    floats = [value for value in struct.unpack("2000d", random.Random(1).randbytes(16000)) if value == value]
    app.start("PRAGMA journal_mode = wal; CREATE TABLE t (v REAL)")
    app.connection.executemany("INSERT INTO t VALUES (?)", zip(floats))
    assert sorted(float(text) for (text,) in app.assert_equal().elements()) == sorted(floats)


def test_a_utf16_database(app):
    app.start("PRAGMA encoding = 'UTF-16be'; CREATE TABLE t (v TEXT PRIMARY KEY); INSERT INTO t VALUES ('é')")
    app.sql("INSERT INTO t VALUES ('😀')")
    assert app.assert_equal() == {("é",): 1, ("😀",): 1}
