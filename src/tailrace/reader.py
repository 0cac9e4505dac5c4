"""A source's changes as Arrow tables, for a program of the user's own."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from tailrace.drivers import links
from tailrace.engine.local_files import Home
from tailrace.engine.plan.preflight import refusal
from tailrace.model.batch import Batch, Op, Rows
from tailrace.model.checkpoint import FORMAT_VERSION, from_json, require_readable, to_json
from tailrace.model.errors import Gap, Problem
from tailrace.model.names import match_tables, suggest
from tailrace.model.position import LAST_MARK, Position
from tailrace.model.schema import Table, TableName
from tailrace.model.secrets import SecretScope
from tailrace.model.source import Need
from tailrace.task_connectors import create_source
from tailrace.taskfile import task_from_values

log = logging.getLogger(__name__)

_LINGER_SECONDS = 0.05
_START_AFRESH = "Call `drop`, then read afresh."


@dataclass(frozen=True)
class _Bookmark:
    source: str
    position: Position
    format_version: int = FORMAT_VERSION
    may_have_missed: bool = False
    """An earlier bookmark may have been lost, and the program has yet to be told."""


def _without_alterations(batch: Batch) -> Batch:
    """A program cannot ask the source what a DDL statement did to the rows, so to it the table is stale."""
    return replace(batch, ops=np.where(batch.is_op(Op.ALTER), Op.STALE, batch.ops).astype(np.uint8))


class Reader:
    """Reads changes from when it is first entered, at least once each. It loads no existing rows.

    The source keeps its log for `name` until `drop` is called.
    """

    def __init__(self, source: str | dict[str, object], *, name: str, tables: Sequence[str] = ("*",)) -> None:
        self._must_resume = False
        self._secrets = SecretScope()
        with self._secrets.entered():
            self._settings = task_from_values({"name": f"{name}.reader", "source": source}, targets=False)
            self._source = create_source(self._settings)
        self._patterns = [tables] if isinstance(tables, str) else tables
        self._home = Home.of(self._settings)
        self._resources = ExitStack()
        self._path = self._home.folder / "bookmark.json"
        self._tables: dict[str, Table] = {}

    def resume(self) -> Self:
        """Says that this reader has run before, so that entering it raises `Gap` rather than start from now."""
        self._must_resume = True
        return self

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._home.locked())
            stack.callback(links.release)
            stack.callback(self._source.close)
            # This comes before preparing, which may itself begin a log.
            if not self._path.exists():
                self._recover_bookmark()
            self._prepare()
            if not self._path.exists():
                self._source.start_afresh()
                is_surely_new = self._source.keeps_position
                self._save(_Bookmark(self._source.identity(), self._source.head(), may_have_missed=not is_surely_new))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _recover_bookmark(self) -> None:
        """The source's log is released only up to the bookmark, so what it still keeps has every unread change."""
        try:
            kept = self._source.kept_position()
        except Gap as error:
            raise Gap(error.message, _START_AFRESH) from error
        if kept:
            log.warning("%s is missing, so reading resumes where the source's log for it begins.", self._path)
            self._save(_Bookmark(self._source.identity(), kept))
        elif self._must_resume:
            message = f"{self._path} is missing, and the source keeps no position for this reader."
            raise Gap(message, "Restore that file or TAILRACE_HOME, or start from now without `resume`.")
        elif not self._source.keeps_position:
            log.warning("%s does not exist, so this reader starts from now, and calls each table stale.", self._path)

    def _prepare(self) -> None:
        catalog = {table.name: table for table in self._source.tables()}
        names: list[TableName] = []
        problems = []
        for text in dict.fromkeys(self._patterns):
            found = match_tables(text, catalog)
            if not found:
                problems.append(Problem(f"No table of the source matches {text}.", suggest(text, catalog)))
            names.extend(found)
        needs = [Need(catalog[name], catalog[name].layout) for name in dict.fromkeys(names)]
        if not problems:
            problems = self._source.prepare(needs, self._settings.source.prepare == "auto")
        if blocking := [problem for problem in problems if not problem.warning]:
            raise refusal(blocking)
        wanted = {need.table.name for need in needs}
        self._tables = {table.id: table for table in self._source.tables() if table.name in wanted}

    def _save(self, bookmark: _Bookmark) -> None:
        self._home.write(self._path, to_json(bookmark))

    def changes(self, *, until_caught_up: bool = False) -> Iterator[tuple[str, pa.Table]]:
        """Yields a table's name with some of its changes. Asking for the next marks the earlier ones as done."""
        bookmark = from_json(_Bookmark, self._path.read_bytes())
        require_readable(bookmark.format_version)
        goal = self._source.head().mark if until_caught_up else LAST_MARK
        try:
            if bookmark.source != self._source.identity():
                raise Gap(f"The source is no longer {bookmark.source}.")
            if bookmark.may_have_missed:
                yield from self._all_stale(bookmark.position)
                bookmark = replace(bookmark, may_have_missed=False)
                self._save(bookmark)
            yield from self._follow(bookmark, goal)
        except Gap as error:
            raise Gap(error.message, _START_AFRESH) from error

    def _all_stale(self, position: Position) -> Iterator[tuple[str, pa.Table]]:
        """A reader that has lost its bookmark looks just like a new one, so neither can be promised every change."""
        for table in self._tables.values():
            stale = Batch.of(table.id, Op.STALE, Rows(1), position.mark, time.time_ns() // 1000)
            yield str(table.name), replace(stale, layout=table.layout).to_arrow()

    def _follow(self, bookmark: _Bookmark, goal: str) -> Iterator[tuple[str, pa.Table]]:
        self._source.lasting_reader()
        with closing(self._source.changes(bookmark.position)) as stream:
            while bookmark.position.mark < goal:
                chunk = stream.read(_LINGER_SECONDS)
                for batch in chunk.batches:
                    if batch.table not in self._tables:
                        continue
                    fresh = batch.between(bookmark.position.mark, LAST_MARK)
                    if len(fresh):
                        yield str(self._tables[batch.table].name), _without_alterations(fresh).to_arrow()
                if chunk.position and chunk.position > bookmark.position:
                    bookmark = replace(bookmark, position=chunk.position)
                    self._save(bookmark)
                stream.release(bookmark.position)

    def drop(self) -> None:
        """Lets the source discard its log, and forgets the position."""
        self._source.drop()
        self._path.unlink(missing_ok=True)
