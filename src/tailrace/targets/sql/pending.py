"""Results that are read later than they are asked for, so that many statements can share a round trip."""

from collections.abc import Callable, Generator
from typing import Generic, TypeVar

Value = TypeVar("Value")
Other = TypeVar("Other")

Steps = Generator[None, None, Value]
"""Work that yields before it reads a `Pending`, so that other tables can send their statements first."""


class Pending(Generic[Value]):
    """Reading the result sends whatever the session has queued, and raises the error of any statement in it."""

    def __init__(self, result: Callable[[], Value]) -> None:
        self.result = result

    def then(self, convert: Callable[[Value], Other]) -> "Pending[Other]":
        return Pending(lambda: convert(self.result()))


def known(value: Value) -> Pending[Value]:
    return Pending(lambda: value)


def finish(steps: Steps[Value]) -> Value:
    """Does the work by itself, waiting for each result in turn."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            value: Value = end.value
            return value
