"""Runs many statements in one round trip, by libpq's pipeline mode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

from tailrace.drivers.postgres.arrays import ArrayParameter
from tailrace.drivers.postgres.connection import Connection, await_result
from tailrace.drivers.postgres.copy import raise_if_failed


class Statement(NamedTuple):
    """The text is a single statement, and no COPY."""

    text: str
    parameters: Sequence[ArrayParameter] = ()


def run_together(connection: Connection, statements: Sequence[Statement], results: list[PGresult]) -> None:
    """Adds each statement's result. The first that fails raises, and the server skips the rest."""
    pgconn = connection.pgconn
    pgconn.enter_pipeline_mode()
    for text, parameters in statements:
        values = [parameter.data for parameter in parameters]
        types = [parameter.oid for parameter in parameters]
        pgconn.send_query_params(text.encode(), values, types, [Format.BINARY] * len(values))
    pgconn.pipeline_sync()
    failure = None
    while (result := _next_result(pgconn)).status != ExecStatus.PIPELINE_SYNC:
        if result.status == ExecStatus.FATAL_ERROR:
            failure = failure or result
            # A server that ends the session says why, and then nothing more.
            if result.error_field(psycopg.pq.DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR":
                raise_if_failed(result)
        elif result.status != ExecStatus.PIPELINE_ABORTED:
            results.append(result)
    pgconn.exit_pipeline_mode()
    if failure:
        raise_if_failed(failure)


def _next_result(pgconn: PGconn) -> PGresult:
    """Passes over the None that follows each statement's result."""
    while True:
        if result := await_result(pgconn):
            return result
        if pgconn.status == psycopg.pq.ConnStatus.BAD:
            raise psycopg.OperationalError("the connection is lost")


def tuples(connection: Connection, result: PGresult) -> list[tuple[Any, ...]]:
    if not result.ntuples:
        return []
    transformer = Transformer(connection)
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)
