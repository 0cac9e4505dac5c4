"""Large new values are compressed with lz4, unless somebody has chosen a method or an index holds them."""

import pytest

from tailrace.conformance.target_suite.rig import Rig, insert
from tests.targets.drivers import PostgresDriver

BODY = "large " * 50_000


@pytest.mark.parametrize(
    ("statement", "method"),
    [
        ("CREATE INDEX ON shop.items (n)", "lz4"),
        ("ALTER DATABASE {database} SET default_toast_compression = pglz", "pglz"),
        ("ALTER TABLE shop.items ALTER body SET COMPRESSION pglz", "pglz"),
        ("CREATE INDEX ON shop.items USING hash (body)", "pglz"),
        ("CREATE INDEX ON shop.items (n, left(body, 10))", "pglz"),
    ],
)
def test_the_method_for_large_values(target, cleanup, statement, method):
    target.script("CREATE SCHEMA shop; CREATE TABLE shop.items (id bigint PRIMARY KEY, body text, n bigint)")
    target.sql(statement.format(database=target.name))
    rig = Rig(PostgresDriver(target), cleanup)
    table = rig.create(rig.table())

    cycle = rig.begin()
    rig.write(cycle, table, [insert(id=str(id_), body=BODY, n="0") for id_ in range(4)])
    rig.write(cycle, table, [insert(id="4", body=BODY[:10_000], n="1")])
    rig.write(cycle, table, [insert(id=str(id_), body=BODY, n="0") for id_ in range(5, 9)])
    rig.commit(cycle)
    cleanup.close()

    methods = "SELECT string_agg(DISTINCT pg_column_compression(body), ',') FROM shop.items WHERE n = %s"
    assert target.value(methods, [0]) == method
    assert target.value(methods, [1]) == "pglz"
    assert target.value("SELECT count(*) FROM shop.items WHERE body = %s", [BODY]) == 8
