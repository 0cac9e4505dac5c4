"""What a terminal shows while a task runs: progress bars for loads, and a table of what streams."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tailrace.cli.output import duration, grid, safe

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tailrace.operations.running_task import RunningTask
    from tailrace.operations.status.report import TableStatus

_MAX_TABLES = 20
_SAMPLES = 12


@contextmanager
def showing(task: "RunningTask") -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(stderr=True), get_renderable=_Display(task).render, redirect_stdout=False):
        yield


class _Display:
    def __init__(self, task: "RunningTask") -> None:
        self._task = task
        self._samples: dict[object, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=_SAMPLES))

    def _rate(self, key: object, count: int) -> float:
        samples = self._samples[key]
        now = time.monotonic()
        samples.append((now, count))
        then, before = samples[0]
        return max(count - before, 0) / (now - then) if now > then else 0

    def render(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        status = self._task.status()
        parts: list[RenderableType] = [Text(safe(f"\n{status.name}: {status.state} {status.error}"), "bold")]
        for target, found in status.targets.items():
            rows = sorted(
                (self._row(target, name, table) for name, table in found.tables.items()),
                key=lambda row: (row[1] == "streaming", -int(str(row[3]))),
            )
            more = f", {len(rows) - _MAX_TABLES:,} more tables" if len(rows) > _MAX_TABLES else ""
            parts.append(
                Text(safe(f"Target {target}: lag {duration(found.lag_seconds)}, cycle {found.cycle_id}{more}"))
            )
            parts.append(grid(["table", "state", "rows", "rows/s", "", ""], rows[:_MAX_TABLES]))
        return Group(*parts)

    def _row(self, target: str, name: str, table: "TableStatus") -> list[object]:
        from rich.progress_bar import ProgressBar

        loaded = table.loaded_rows
        total = table.estimated_rows
        count = table.counts.read if loaded is None else loaded
        rate = self._rate((target, name, loaded is None), count)
        if loaded is None:
            return [name, table.state, count, round(rate), "", table.reason.partition("\n")[0]]
        left = f"{duration((total - loaded) / rate)} left" if total and rate and total > loaded else ""
        return [name, table.state, count, round(rate), ProgressBar(total, loaded, 24), left]
