"""Connections through PyHive, the driver for Hive and Spark SQL, which does not raise its errors as DB-API says."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tailrace.drivers.address import CHECK_ADDRESS
from tailrace.drivers.alchemy.connection import Server
from tailrace.model.errors import Transient, UsageError

_JAVA_CLASSES = re.compile(r"^(?:(?:Error running query|(?:\[[\w.]+\] )?(?:\w+\.)+\w+(?:Exception|Error)): )+")
"""These stand before the words of a message."""


class HiveServer(Server):
    def __init__(self, url: str, role: str, folder: Path) -> None:
        super().__init__(url, role, folder)
        # It comes with the driver, which is now known to be installed.
        from thrift.Thrift import TException

        self._link_error: type[Exception] = TException
        sa.event.listen(self.engine, "handle_error", _unwrap_response)

    def connect(self) -> sa.Connection:
        try:
            return super().connect()
        except self._link_error as error:
            raise Transient(f"Cannot connect to the {self.role}: {error}", CHECK_ADDRESS) from error
        except ValueError as error:
            fix = "With a password, add `?auth=LDAP` or `?auth=CUSTOM`."
            raise UsageError(f"The URL of the {self.role} is not valid: {error}", fix) from None

    @contextmanager
    def errors(self) -> Iterator[None]:
        with super().errors():
            try:
                yield
            except self._link_error as error:
                raise Transient(f"The connection to the {self.role} was lost: {error}") from error


def _unwrap_response(context: sa.engine.ExceptionContext) -> None:
    """The error holds the server's whole response, with Java's stack. This leaves the message and the state."""
    error: Any = context.original_exception
    status = getattr(error.args[0], "status", None) if error.args else None
    if status:
        error.args = (_JAVA_CLASSES.sub("", status.errorMessage or ""),)
        error.sqlstate = status.sqlState
