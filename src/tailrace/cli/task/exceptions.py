from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption, TaskArgument, load_task
from tailrace.cli.output import say, say_grid, say_json

if TYPE_CHECKING:
    from tailrace.operations.quarantine import QuarantinedRow, QuarantineReport

_MENDED = {True: "yes", False: "no", None: "not known"}
_SHOWN_CHARACTERS = 80


def command(
    task: TaskArgument,
    retry: Annotated[bool, typer.Option("--retry", help="First read the unmended rows from the source again.")] = False,
    unmended: Annotated[bool, typer.Option("--unmended", help="Leave out the rows that are mended.")] = False,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="Only this target.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many to list.")] = 100,
    offset: Annotated[int, typer.Option(min=0, help="How many to pass over.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """List the quarantined rows, and say which are mended."""
    from tailrace.operations import commands
    from tailrace.operations.quarantine import Page, QuarantineReport

    page = Page(limit, offset, unmended, target)
    if not remote.in_fleet(task):
        perform = commands.retry_quarantined if retry else commands.quarantined
        report = perform(load_task(task), page)
    elif retry:
        remote.warn_of_catching_up(task)
        report = remote.ask(QuarantineReport, "POST", task, "quarantined/retry", **vars(page))
    else:
        report = remote.ask(QuarantineReport, "GET", task, "quarantined", **vars(page))
    if as_json:
        say_json(report)
    else:
        _show(report, retry, unmended)
    if retry and report.unmended:
        raise typer.Exit(1)


def _show(report: "QuarantineReport", retried: bool, unmended_only: bool) -> None:
    from tailrace.operations.quarantine import MAX_RECORDS

    if report.rows:
        say_grid(["target", "table", "key", "column", "cycle", "mended", "reason"], map(_cells, report.rows))
        say("")
    if report.total:
        say(f"Quarantined rows: {report.total:,}. Not mended: {report.unmended:,}.")
    else:
        say("No row waits to be mended." if unmended_only else "No row has been quarantined.")
    if report.left_out:
        end = report.offset + len(report.rows)
        more = f" `--offset {end}` lists the next." if end < report.total else ""
        say(f"This list leaves out {report.left_out:,} of them.{more}")
    if report.is_cut:
        say(f"Only the latest {MAX_RECORDS:,} records of each target were read. The rest are in tailrace_exceptions.")
    if report.unmended:
        again = "again" if retried else "with --retry"
        say(f"Correct the rows on the source, or correct the target or the task and run this {again}.")


def _cells(row: "QuarantinedRow") -> list[object]:
    cells = (row.key or row.row).items()
    key = ", ".join(f"{name}={'NULL' if value is None else value}" for name, value in cells)
    if len(key) > _SHOWN_CHARACTERS:
        key = key[:_SHOWN_CHARACTERS] + "..."
    return [row.target, row.table, key, row.column or "", str(row.cycle_id), _MENDED[row.mended], row.reason]
