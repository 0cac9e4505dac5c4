"""What the suite needs to run against a database of the user's, and to leave it as it was."""

from collections.abc import Mapping
from typing import Any

import pytest

from tailrace.conformance.target_suite.driver import TargetDriver
from tailrace.model.connector import Endpoint, find, scheme_of
from tailrace.model.destination import Evolution
from tailrace.model.schema import Kind, TableName, Type


def create_target(url: str, options: Mapping[str, object], task: str) -> Any:
    connector = find("target", scheme_of(url))
    return connector.create(Endpoint(url, connector.options(**options), task, "default"))


class ScratchDriver(TargetDriver):
    """Notes the tables that it makes, and stops before it would touch any other."""

    unfit: tuple[Type, str, str] | None = (Type(Kind.DECIMAL, 10, 2), "1.50", "1.505")

    def __init__(self, url: str, options: Mapping[str, object] | None = None) -> None:
        self._url = url
        self._options = options or {}
        self._made: set[TableName] = set()
        self._reader = create_target(url, self._options, "reader")

    def require_empty(self) -> None:
        if self.footprint():
            self._reader.close()
            pytest.exit(
                "That database has Tailrace's control tables, which the suite would drop. Give it an empty one."
            )

    def open(self, task: str) -> Any:
        target = create_target(self._url, self._options, task)
        target.evolve = self._noting(target.evolve)
        target.loader = self._noting(target.loader)
        target.resumable_loader = self._noting(target.resumable_loader)
        return target

    def _noting(self, method: Any) -> Any:
        """Wraps a method of the target that makes or replaces a table."""

        def noted(evolution: Evolution, *arguments: object) -> Any:
            name = evolution.new.name
            if name not in self._made and self.read(name, ()) is not None:
                pytest.exit(f"That database has a table {name}, which the suite would change. Give it an empty one.")
            self._made.add(name)
            return method(evolution, *arguments)

        return noted
