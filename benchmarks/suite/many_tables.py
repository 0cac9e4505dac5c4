"""Time and memory as the number of tables grows tenfold; each has 100 rows."""

from benchmarks.usage import measure_catch_up
from tests.harness.compare import assert_equal

CREATE = """
    CREATE TABLE t{0} (id int PRIMARY KEY, amount numeric(12,2), note text);
    INSERT INTO t{0} SELECT g, g / 4.0, md5(g::text) FROM generate_series(1, 100) g;
"""
CHANGE = """
    UPDATE t{0} SET amount = amount + 1 WHERE id <= 10;
    DELETE FROM t{0} WHERE id = 50;
    INSERT INTO t{0} VALUES (101, 0, 'new');
"""


def run(bench):
    few = bench.scaled(100, at_least=10)
    for count in (few, 10 * few):
        source = bench.source_server.create_database()
        target = bench.postgres_target()
        task = bench.task(source, target)
        for step, script in {"load": CREATE, "start with nothing to do": "", "a change to each": CHANGE}.items():
            source.script("".join(script.format(number) for number in range(count)))
            bench.settle(source, target)
            bench.record(f"{count:,} tables: {step}", **measure_catch_up(task))
        assert_equal(source, target)
