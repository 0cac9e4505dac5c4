from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption, load_task
from tailrace.cli.fleet import ls
from tailrace.cli.output import duration, say, say_grid, say_json

if TYPE_CHECKING:
    from tailrace.operations.status.report import Status


def command(
    task: Annotated[
        str | None, typer.Argument(metavar="[TASK]", help="Default: the fleet's, or all that have run here.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show state, position, lag and counts, per target and table."""
    from tailrace.engine.local_files import Home
    from tailrace.operations import commands
    from tailrace.operations.status.report import Status

    if task is None and remote.configured():
        return ls.command(as_json=as_json)
    if task and remote.in_fleet(task):
        status = remote.ask(Status, "GET", task, "status")
        return say_json(status) if as_json else show(status)
    local = [] if task and Path(task).exists() else list(filter(None, map(commands.local_status, Home.all())))
    if task is None:
        if as_json:
            return say_json(local, list[Status])
        return _list(local) if local else say("No task has run on this machine. Start one with `tailrace run TASK`.")
    named = [status for status in local if status.name == task]
    status = named[0] if len(named) == 1 else commands.status(load_task(task))
    return say_json(status) if as_json else show(status)


def _list(statuses: list["Status"]) -> None:
    def row(status: "Status") -> list[object]:
        tables = sum(len(target.tables) for target in status.targets.values())
        errors = [status.error, *(target.step_error for target in status.targets.values())]
        return [
            status.name,
            status.state,
            duration(status.lag_seconds),
            tables,
            len(status.suspended),
            sum(table.unmended for _, _, table in status.unmended),
            next(filter(None, errors), "").partition("\n")[0],
        ]

    say_grid(["task", "state", "lag", "tables", "suspended", "quarantined", ""], map(row, statuses))


def show(status: "Status") -> None:
    say(f"Task {status.name}: {status.state}", *filter(None, [status.error]))
    for name, target in status.targets.items():
        lag = f", lag {duration(target.lag_seconds)}" if status.pid else ""
        say(f"\nTarget {name}: position {target.position or 'none'}, cycle {target.cycle_id}{lag}")
        say(*filter(None, [target.error, target.step_error]))
        if target.failed_cycles:
            say(
                f"Cycles with a failed step: {len(target.failed_cycles):,}. "
                "`tailrace cycles TASK --failed` lists them, and `--replay ID` runs one's steps again."
            )
        rows = [
            [
                label,
                table.state,
                (table.loaded_rows or 0) + table.counts.read,
                table.counts.filtered,
                table.counts.written,
                table.counts.unmatched,
                table.counts.quarantined,
                duration(table.lag_seconds),
                f"{table.verified_at:%Y-%m-%d %H:%M} UTC" if table.verified_at else "never",
            ]
            for label, table in target.tables.items()
        ]
        if rows:
            say_grid(
                ["table", "state", "read", "filtered", "written", "unmatched", "quarantined", "lag", "proved equal"],
                rows,
            )
        say(*(f"\n{label} is {table.state}: {table.reason}" for label, table in target.tables.items() if table.reason))
        for label, table in target.tables.items():
            if table.doubts:
                say(f"\n{label} is in doubt until it is mended: {'; '.join(table.doubts)}.")
            if table.unmended:
                rows_are = "row is" if table.unmended == 1 else "rows are"
                problem = f"{table.unmended:,} quarantined {rows_are} not mended"
                say(f"\n{label} needs attention: {problem}. Run `tailrace exceptions TASK`.")
            if table.difference:
                say(f"\nA verification found {label} different: {table.difference}.")
        for table_name, columns in target.unpurged.items():
            say(f"\n{table_name} may still hold old values of {', '.join(columns)}. Run `tailrace purge TASK`.")
    if status.tuning:
        say("")
        say_grid(
            ["tuning", "target", "chosen", "why"], ([c.name, c.target or "", c.value, c.reason] for c in status.tuning)
        )
