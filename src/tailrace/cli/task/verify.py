from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption, TablesArgument, TaskArgument, load_task
from tailrace.cli.output import say, say_grid, say_json

if TYPE_CHECKING:
    from tailrace.operations.verify.report import Verification


def command(
    task: TaskArgument,
    tables: TablesArgument = None,
    repair: Annotated[bool, typer.Option("--repair", help="Write the rows that differ, then verify again.")] = False,
    where: Annotated[str, typer.Option(metavar="EXPR", help="Only the rows that meet this condition.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Prove that the targets equal the source, running or not. Exit status 3 says that they differ."""
    from tailrace.operations import commands
    from tailrace.operations.verify.report import Verification

    if remote.in_fleet(task):
        remote.warn_of_catching_up(task)
        verification = remote.ask(Verification, "POST", task, "verify", table=tables, repair=repair, where=where)
    else:
        verification = commands.verify(load_task(task), tables or (), repair, where)
    if as_json:
        say_json(verification)
    else:
        show(verification)
    raise typer.Exit(verification.exit_status)


def show(verification: "Verification") -> None:
    headers = ["table", "target", "verdict", "source rows", "target rows", "position"]
    say_grid(
        headers, ([t.table, t.target, t.verdict, t.source_rows, t.target_rows, t.position] for t in verification.tables)
    )
    for table in verification.tables:
        if table.started_at and table.started_at < verification.started_at:
            say(f"\n{table.table} on {table.target} went on from a verification begun at {table.started_at:%H:%M} UTC.")
        if table.differences:
            say(f"\n{table.table} on {table.target}: {table.counts}", *filter(None, [table.reason]))
        elif table.reason:
            say(f"\n{table.table} was not verified on {table.target}: {table.reason}")
        for row in table.differences:
            key = ", ".join(f"{name}={'NULL' if value is None else value[:80]}" for name, value in row.key.items())
            columns = f": {', '.join(row.columns)}" if row.columns else ""
            say(f"  {row.kind} ({key}){columns}")
    partly = any(table.verdict == "not_comparable" for table in verification.tables)
    right = "The tables that can be compared are right." if partly else "The copy is right."
    verdicts = {
        0: "The rows that meet the condition are right." if verification.where else right,
        3: "The copy differs. `tailrace verify TASK --repair` mends it.",
    }
    say("", verdicts.get(verification.exit_status, "Not every table could be verified."))
