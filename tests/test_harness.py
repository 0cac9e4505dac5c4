"""The judges must notice what they exist to notice."""

import psycopg
import pytest

from tests.harness.bank import POSTGRES_TRANSFER, Auditor, Bank
from tests.harness.compare import differences

TABLE = "CREATE TABLE t (a text, b numeric); INSERT INTO t VALUES ('x', 1.0), ('x', 1.0), (NULL, 2);"


@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE t",
        "ALTER TABLE t ADD c int",
        "UPDATE t SET a = '' WHERE a IS NULL",
        "UPDATE t SET b = 1.00 WHERE b = 1",
        "INSERT INTO t VALUES ('x', 1.0), ('x', 1.0)",
    ],
)
def test_comparison_notices(source, target, damage):
    source.sql(TABLE)
    target.sql(TABLE)
    assert differences(source, target) == []
    target.sql(damage)
    assert len(differences(source, target)) == 1


def test_comparison_ignores_partitions_column_order_and_settings(source, target):
    source.script(f"""
        ALTER DATABASE {source.name} SET DateStyle = 'SQL, DMY';
        CREATE TABLE t (id int, day date) PARTITION BY RANGE (id);
        CREATE TABLE leaf PARTITION OF t DEFAULT;
        INSERT INTO t VALUES (1, '2031-02-11');
    """)
    target.sql("CREATE TABLE t AS SELECT date '2031-02-11' AS day, 1 AS id")
    assert differences(source, target) == []


def test_comparison_across_engines(source, duckdb_target):
    table = """
        CREATE TABLE public.t (a float8, b real, c bool, d timestamptz, e bytea, f text[], g numeric(6,2));
        INSERT INTO public.t VALUES
          (100, 0.1, true, '2031-02-11 01:02:03.5+02', 'ab', ARRAY['a b', NULL, '', 'q"', 'x'], 1.5),
          (1e15, 1e6, false, 'infinity', '', NULL, NULL), ('NaN', '-Infinity', NULL, NULL, NULL, NULL, 0),
          (1.5e-7, 0, NULL, NULL, NULL, NULL, 0);
    """
    source.sql(table)
    assert differences(source, duckdb_target) == ["public.t: not on the target"]
    duckdb_target.sql("CREATE SCHEMA public;" + table)
    assert differences(source, duckdb_target) == []
    duckdb_target.sql("UPDATE public.t SET a = nextafter(a, 0) WHERE c")
    assert len(differences(source, duckdb_target)) == 1


@pytest.mark.parametrize("statement", range(6))
def test_auditor_notices_part_of_a_transaction(source, statement):
    bank, auditor = Bank(source, seed=1), Auditor(source)
    transfer = POSTGRES_TRANSFER.format(walker=1, payer=1, payee=2, amount=5)
    source.sql(transfer)
    auditor.audit()
    assert auditor.steps == bank.steps() == 1
    source.sql(transfer.split(";")[statement])
    with pytest.raises(AssertionError, match="rule broken"):
        auditor.audit()


@pytest.mark.parametrize(("fault", "rows"), [("cut_at", 0), ("swallow_commit_reply", 1)])
def test_proxy_faults(target, proxy_to, fault, rows):
    proxy = proxy_to(target)
    getattr(proxy, fault)(b"marker")
    with pytest.raises(psycopg.OperationalError), psycopg.connect(target.url_with(port=proxy.port)) as connection:
        connection.execute("CREATE TABLE t (note text)")
        connection.commit()
        connection.execute("INSERT INTO t VALUES ('marker')")
    assert proxy.tripped.is_set()
    assert target.value("SELECT count(*) FROM t") == rows
