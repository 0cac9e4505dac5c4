"""Runs the statements that `prepare: auto` may, without holding up the application."""

from collections.abc import Callable
from dataclasses import replace

from tailrace.drivers.dbapi import DbapiServer
from tailrace.model.errors import Problem, TailraceError, Transient

GIVE_WAY = "SET DEADLOCK_PRIORITY -10"
"""Reading the catalog waits for open DDL. If that ends in a deadlock, we must lose it and not the application."""
_LOCK_MILLISECONDS = 1000


def alter(server: DbapiServer, *statements: str) -> None:
    """The application queues behind a call that waits for a lock, so none waits long."""
    with server.session() as session:
        session.run(GIVE_WAY)
        session.run(f"SET LOCK_TIMEOUT {_LOCK_MILLISECONDS}")
        for statement in statements:
            session.run(statement)
        session.run("SET LOCK_TIMEOUT -1")


def mend_automatic(server: DbapiServer, check: Callable[[], list[Problem]]) -> list[Problem]:
    """Returns the problems that are left."""
    problems = check()
    if any(problem.table is None and not (problem.automatic or problem.warning) for problem in problems):
        return problems
    failures: dict[str | None, Problem] = {}
    for problem in problems:
        if not problem.automatic:
            continue
        try:
            alter(server, *problem.statements)
        except Transient as error:
            if problem.table is None:
                raise
            message = f"Waiting to start capturing {problem.table}. {error.message}"
            failures[problem.table] = Problem(message, table=problem.table, waiting=True)
        except TailraceError as error:
            message = f"{problem.message} {error.message}"
            failures[problem.table] = replace(problem, message=message, fix="Have a DBA run:", automatic=False)
            if problem.table is None:
                break
    left = check() if any(problem.automatic for problem in problems) else problems
    return [failures.get(problem.table, problem) if problem.automatic else problem for problem in left]
