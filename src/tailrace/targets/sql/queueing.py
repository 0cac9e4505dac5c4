"""A session across a network, which queues statements until a result is needed and then sends them together."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tailrace.model.errors import BadRow, Locked, TableError, TailraceError, Transient
from tailrace.model.schema import TableName
from tailrace.model.together import TableFailed
from tailrace.targets.sql.dialect import Session
from tailrace.targets.sql.pending import Pending, Value

Statement = TypeVar("Statement")
Reply = TypeVar("Reply")
Tuples = list[tuple[Any, ...]]


@dataclass
class _Request(Generic[Statement, Reply]):
    statement: Statement
    read: Callable[[Reply], Any]
    working_for: TableName | None
    is_check: bool = False
    """It belongs to `send_check`, and so to no table's work, whichever is under way."""
    is_answered: bool = False
    value: Any = None


class QueueingSession(Session, Generic[Statement, Reply]):
    def __init__(self) -> None:
        self._queued: list[_Request[Statement, Reply]] = []

    @abstractmethod
    def _exchange(self, statements: Sequence[Statement], replies: list[Reply]) -> None:
        """Runs the statements in order and adds their replies. The first that fails raises, and no later one runs."""

    @abstractmethod
    def _queue_text(self, statement: str, read: Callable[[Tuples], Value]) -> Pending[Value]:
        """Is `_queue` for a statement without a stage, whose rows are read as the driver's values."""

    def query(self, *statements: str) -> Tuples:
        # One of these may commit, so the replies to earlier statements are checked first.
        self.flush()
        return self.send_query(*statements).result()

    def send_query(self, *statements: str) -> Pending[Tuples]:
        return self._queue_all(statements, list)

    def send_check(self, check: Callable[[Tuples], None], *statements: str) -> None:
        earlier = len(self._queued)
        self._queue_all(statements, check)
        for request in self._queued[earlier:]:
            request.is_check = True

    def _queue_all(self, statements: Sequence[str], read: Callable[[Tuples], Value]) -> Pending[Value]:
        *earlier, last = statements
        for statement in earlier:
            self._queue_text(statement, list)
        return self._queue_text(last, read)

    def _queue(self, statement: Statement, read: Callable[[Reply], Value]) -> Pending[Value]:
        """`read` sees the reply even if nobody asks for the result, so it may raise to refuse it."""
        request = _Request(statement, read, self.working_for)
        self._queued.append(request)

        def result() -> Value:
            if not request.is_answered:
                self.flush()
            assert request.is_answered, "The statement was dropped when an earlier one failed."
            value: Value = request.value
            return value

        return Pending(result)

    def flush(self) -> None:
        requests = self._queued
        if not requests:
            return
        self._queued = []
        replies: list[Reply] = []
        failure = None
        try:
            self._exchange([request.statement for request in requests], replies)
        except TailraceError as error:
            failure = error
        for request, reply in zip(requests, replies, strict=False):
            try:
                request.value = request.read(reply)
            except TailraceError as error:
                if isinstance(error, BadRow) and isinstance(failure, Transient):
                    # A deadlock may have ended the transaction, and then no row can be set aside in it.
                    break
                raise self._blamed(request, error) from error.__cause__
            request.is_answered = True
        if failure:
            # A failure after the last reply is that of a commit which no statement asked for.
            failed = requests[min(len(replies), len(requests) - 1)]
            raise self._blamed(failed, failure) from failure.__cause__

    def _blamed(self, request: _Request[Statement, Reply], error: TailraceError) -> Exception:
        """The table whose work happens to send the queue must not take another's error for its own."""
        if request.is_check and isinstance(error, Locked):
            # The engine would hold back a table for `Locked`.
            message = f"Another session has locked Tailrace's control tables on the target. {error.message}"
            return Transient(message, "End its transaction. Nothing is lost.")
        if request.working_for == self.working_for or not isinstance(error, TableError | Locked):
            return error
        if request.working_for:
            return TableFailed(request.working_for, error)
        return TailraceError(error.message, error.fix) if isinstance(error, TableError) else error
