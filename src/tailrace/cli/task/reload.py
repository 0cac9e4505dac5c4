from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import SUSPENDED, JsonOption, TablesArgument, TaskArgument, load_task
from tailrace.cli.output import say, say_json
from tailrace.model.errors import UsageError

if TYPE_CHECKING:
    from tailrace.operations.status.report import Status


def command(
    task: TaskArgument,
    tables: TablesArgument = None,
    everything: Annotated[bool, typer.Option("--all", help="Every table. Also accepts a lost log.")] = False,
    where: Annotated[str, typer.Option(metavar="EXPR", help="Only the rows that meet this condition.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Compare tables with the source and mend what differs, suspended ones too, running or not."""
    from tailrace.operations import commands
    from tailrace.operations.status.report import Status

    if bool(tables) == everything:
        raise UsageError("Name the tables to reload, or give --all.")
    if remote.in_fleet(task):
        remote.warn_of_catching_up(task)
        status = remote.ask(Status, "POST", task, "reload", table=tables, all=everything, where=where)
    else:
        status = commands.reload(load_task(task), tables or (), where)
    if as_json:
        say_json(status)
    else:
        _show(status)
    raise typer.Exit(SUSPENDED if status.suspended else 0)


def _show(status: "Status") -> None:
    for target, found in status.targets.items():
        for name, table in found.tables.items():
            if table.state == "suspended":
                say(f"{name} is suspended on {target}: {table.reason}")
            else:
                say(f"Reloaded {name} into {target}.")
