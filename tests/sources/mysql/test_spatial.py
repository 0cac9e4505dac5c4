"""POINT and MULTIPOINT end in "int", and are no integers."""

import logging

from tests.harness.live import live, loads


def test_a_change_to_a_table_with_points_needs_no_mend(database, make_task, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tailrace")
    database.sql("CREATE TABLE places (id int PRIMARY KEY, one point, many multipoint)")
    with live(make_task(database, {"url": f"file://{tmp_path}/out", "format": "json"})) as running:
        assert loads(caplog) == [f"{database.name}.places"]
        database.sql("INSERT INTO places VALUES (1, point(1, 2), multipoint(point(3, 4)))")
        running.sync()
        assert "in doubt" not in caplog.text
        assert loads(caplog) == []
