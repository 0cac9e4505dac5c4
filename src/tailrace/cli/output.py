"""Reports go to standard output and logs to standard error, with no secret and no control character in either."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from tailrace.model.secrets import redact

if TYPE_CHECKING:
    from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {
    "green": ("streaming", "equal", "repaired", "ok"),
    "yellow": ("starting", "loading", "retrying", "pending"),
    "red": ("suspended", "failed", "different"),
}


def safe(text: object) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", redact(str(text)))


def say(*lines: object) -> None:
    for line in lines:
        print(safe(line))


def say_json(report: object, kind: Any = None) -> None:
    """Texts that may hold a secret were redacted when they were made: a key in a report must stay as it is."""
    from tailrace.model.checkpoint import to_json

    print(json.dumps(json.loads(to_json(report, kind)), indent=2))


def grid(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    from rich.table import Table
    from rich.text import Text

    def cell(value: object) -> Any:
        if hasattr(value, "__rich_console__"):
            return value
        if isinstance(value, int):
            return Text(f"{value:,}", justify="right")
        text = "" if value is None else safe(value)
        style = next((colour for colour, words in _COLOURS.items() if text in words), "")
        return Text(text, style, overflow="fold")

    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(cell, row))
    return table


def say_grid(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(grid(headers, rows))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
    for unit, size in units:
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e3:.0f} ms"


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        message = safe(self.format(record))
        level = record.levelname.lower()
        moment = datetime.now(UTC)
        if self._as_json:
            line = json.dumps({"time": moment.isoformat(), "level": level, "message": message})
        elif hasattr(record, "final"):
            line = f"Error: {message}"
        else:
            line = f"{moment:%Y-%m-%dT%H:%M:%SZ} {level:<7} {message}"
        try:
            # Looked up each time, since a live display takes the stream over.
            print(line, file=sys.stderr, flush=True)
        except OSError:
            return


def configure_logging(as_json: bool, debug: bool | None = None) -> None:
    root = logging.getLogger()
    ours = logging.getLogger("tailrace")
    root.handlers = [_Handler(as_json)]
    if debug is not None:
        ours.setLevel(logging.DEBUG if debug else logging.INFO)
        root.setLevel(logging.WARNING if debug else logging.CRITICAL)
