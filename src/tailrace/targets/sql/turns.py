"""Lets several tables' work take turns on one session, so that round trips follow the longest work and not the sum."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tailrace.model.errors import BadRow, Locked, TableError
from tailrace.model.schema import TableName
from tailrace.model.together import TableFailed
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.pending import Steps, Value


@contextmanager
def _working_for(session: Session, name: TableName) -> Iterator[None]:
    """The errors of the statements that are made meanwhile are raised as `TableFailed`, whenever they are sent."""
    session.working_for = name
    try:
        yield
    except (TableError, Locked) as error:
        raise TableFailed(name, error) from error
    finally:
        session.working_for = None


def take_turns(
    session: Session, works: Mapping[TableName, Steps[Value]], explain: Callable[[TableName, BadRow], BadRow]
) -> dict[TableName, Value]:
    """Returns what each work returned, once all their statements have been answered.

    A queued statement fails outside the work that made it, so `explain` gives a bad row its table's name and a fix.
    """
    try:
        return _in_rounds(session, works)
    except TableFailed as failure:
        if isinstance(failure.error, BadRow):
            raise TableFailed(failure.table, explain(failure.table, failure.error)) from failure.error
        raise


def _in_rounds(session: Session, works: Mapping[TableName, Steps[Value]]) -> dict[TableName, Value]:
    results: dict[TableName, Value] = {}
    while len(results) < len(works):
        for name, steps in works.items():
            if name in results:
                continue
            with _working_for(session, name):
                try:
                    next(steps)
                except StopIteration as end:
                    results[name] = end.value
    session.flush()
    return results
