"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tailrace.model.settings import TaskSettings

TaskArgument = Annotated[
    str, typer.Argument(metavar="TASK", help="A task file, or the name of a fleet task.", show_default=False)
]
TablesArgument = Annotated[list[str] | None, typer.Argument(metavar="[TABLE]...", help="Names or patterns.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NamesArgument = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Fleet tasks.")]
TagsOption = Annotated[list[str] | None, typer.Option("--tag", metavar="T", help="Those with this tag. Repeatable.")]
AllOption = Annotated[bool, typer.Option("--all", help="Every task.")]

SUSPENDED = 4


def load_task(task: str) -> "TaskSettings":
    from tailrace.taskfile import read_task

    return read_task(Path(task))
