from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption, TaskArgument, load_task
from tailrace.cli.output import say, say_json

if TYPE_CHECKING:
    from tailrace.operations.purge import PurgeReport


def command(
    task: TaskArgument,
    yes: Annotated[bool, typer.Option("--yes", help="Do it. Otherwise it only says what it would do.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Erase what the targets still hold of columns that are now excluded or masked."""
    from tailrace.operations import commands
    from tailrace.operations.purge import PurgeReport

    if remote.in_fleet(task):
        if yes:
            remote.warn_of_catching_up(task)
        report = remote.ask(PurgeReport, "POST" if yes else "GET", task, "purge")
    else:
        report = commands.purge(load_task(task), yes)
    if as_json:
        say_json(report)
    else:
        _show(report)
    raise typer.Exit(1 if report.obstructed else 0)


def _show(report: "PurgeReport") -> None:
    if not report.targets:
        return say("Nothing to purge: no column is known to have been sent before it was excluded or masked.")
    for name, target in report.targets.items():
        say(f"Target {name}:")
        for each in target.columns:
            what = f"{each.table}, column {each.column}: {each.action}."
            if each.obstacle:
                say(f"  Not done: {what}", each.obstacle)
            else:
                say(f"  Done: {what}" if report.confirmed else f"  To do: {what}")
        say(f"  Cannot be recalled: {target.not_recalled}.")
    if not report.confirmed:
        say("Nothing was changed. Add --yes to purge. That cannot be undone, and deletes a lake table's snapshots.")
