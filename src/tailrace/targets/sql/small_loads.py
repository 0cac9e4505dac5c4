"""Fills the shadows of many small tables in a few round trips."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tailrace.model.batch import Rows
from tailrace.model.destination import Destination
from tailrace.model.errors import BadRow
from tailrace.model.schema import Column
from tailrace.targets.sql.control import Control
from tailrace.targets.sql.dialect import Dialect, Session
from tailrace.targets.sql.loader import SqlLoader


def provide_for(dialect: Dialect, session: Session, tables: Sequence[Destination]) -> None:
    """Makes each schema, and each type, once for all the tables."""
    columns: dict[str, dict[str, Column]] = defaultdict(dict)
    for table in tables:
        columns[table.name.schema] |= {repr(column.type): column for column in table.columns}
    with dialect.creating:
        for schema, by_type in columns.items():
            session.provide(schema, list(by_type.values()))


def fill_together(
    dialect: Dialect, control: Control, session: Session, loads: Mapping[SqlLoader, Rows]
) -> list[SqlLoader]:
    """Returns the loaders that it has finished. It leaves out one whose rows can be seen not to fit."""
    control.begin(session)
    session.query(*(statement for loader in loads for statement in loader.creation()))
    shadows = session.glance_at([loader.filling for loader in loads])
    if not dialect.transactional_ddl:
        control.begin(session)
    # Nothing is queued until all rows have been judged, so that a `BadRow` here is about this very table.
    admitted = {}
    for loader, rows in loads.items():
        loader.take_shadow(shadows[loader.filling])
        with suppress(BadRow):
            admitted[loader] = loader.admitted(session, rows)
    for loader, rows in admitted.items():
        loader.send_rows(session, rows)
    repeats = {loader: loader.repeats_unguarded_key(session) for loader in admitted}
    finished = [loader for loader in admitted if not repeats[loader].result()]
    session.query(*(statement for loader in finished for statement in loader.completion()), "COMMIT")
    return finished
