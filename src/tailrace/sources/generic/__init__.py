import re
from dataclasses import replace
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator

from tailrace.drivers import reaches
from tailrace.model.connector import Connector
from tailrace.model.settings import Duration, Names, seconds
from tailrace.sources.shared.copy_diff.options import CopyOptions


def _overlap(text: object) -> timedelta | int:
    if re.fullmatch(r"[0-9]{1,18}", str(text)):
        return int(str(text))
    return timedelta(seconds=min(seconds(text), 10**9))


class GenericOptions(CopyOptions):
    poll: Duration = 60
    schemas: Names = []  # noqa: RUF012
    """By default, the connection's own."""
    cursor: Names = []  # noqa: RUF012
    """Each table is polled by the first of these columns that it has. With none, copies are compared."""
    overlap: Annotated[timedelta | int | None, BeforeValidator(_overlap, str | int)] = None
    """How far behind the greatest cursor seen a row may still appear: a time, or a count for an integer column."""


CONNECTOR = Connector(
    title="Any database that SQLAlchemy reaches",
    factory="tailrace.sources.generic.source:create",
    method="comparing copies by key, or polling a cursor column; not log capture",
    guarantee="each row's state at every look; a cursor sees no deletes",
    tested_against="real PostgreSQL, MariaDB, Firebird and Spark SQL; no other system",
    extra="sql",
    options=GenericOptions,
    reach=replace(reaches.SQLALCHEMY, harmless=(*reaches.SQLALCHEMY.harmless, "schemas", "cursor", "overlap")),
)
