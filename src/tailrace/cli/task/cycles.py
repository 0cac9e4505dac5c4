from typing import TYPE_CHECKING, Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption, TaskArgument, load_task
from tailrace.cli.output import say, say_grid, say_json
from tailrace.model.errors import UsageError

if TYPE_CHECKING:
    from tailrace.model.checkpoint import CycleRecord


def command(
    task: TaskArgument,
    failed: Annotated[bool, typer.Option("--failed", help="Only those with a failed step.")] = False,
    through: Annotated[int | None, typer.Option(metavar="ID", help="Start the list at that cycle.")] = None,
    replay: Annotated[int | None, typer.Option(metavar="ID", help="Run that cycle's steps again.")] = None,
    dismiss: Annotated[
        int | None, typer.Option(metavar="ID", help="Stop flagging the failed steps of the cycles up to that one.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="Only this target.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many to list.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List the latest cycles, with the results of their steps."""
    from tailrace.operations import commands
    from tailrace.operations.cycles import CycleLists, CycleRequest

    if replay is not None and dismiss is not None:
        raise UsageError("Give either --replay or --dismiss.")
    if replay is not None:
        request = CycleRequest(1, target, replay=replay)
    elif dismiss is not None:
        request = CycleRequest(limit, target, failed=True, dismiss=dismiss)
    else:
        request = CycleRequest(limit, target, through, failed)

    if not remote.in_fleet(task):
        found = commands.cycles(load_task(task), request)
    elif replay is not None:
        found = remote.ask(CycleLists, "POST", task, f"cycles/{replay}/replay", target=target)
    elif dismiss is not None:
        found = remote.ask(CycleLists, "POST", task, f"cycles/{dismiss}/dismiss", limit=limit, target=target)
    else:
        found = remote.ask(
            CycleLists, "GET", task, "cycles", limit=limit, target=target, through=through, failed=failed
        )

    if as_json:
        say_json(found, CycleLists)
    elif rows := [_row(name, record) for name, records in found.items() for record in records]:
        say_grid(["target", "cycle", "committed", "position", "read", "filtered", "written", "tables", "steps"], rows)
        for name, records in found.items():
            if len(records) == limit and records[-1].id > 1 and replay is None:
                say(f"Cycles of {name} before {records[-1].id} are left out: add --through {records[-1].id - 1}.")
    elif request.failed:
        say("No cycle has a failed step.")
    else:
        say("There are no cycles yet.")
    if replay is not None and any(record.failures for records in found.values() for record in records):
        raise typer.Exit(1)


def _row(target: str, record: "CycleRecord") -> list[object]:
    counts = [sum(getattr(table, name) for table in record.tables.values()) for name in ("read", "filtered", "written")]
    tables = ", ".join(record.tables) if len(record.tables) <= 3 else f"{len(record.tables):,} tables"
    steps = []
    for result in record.steps:
        steps.append(f"{result.step} ok" if result.ok else f"{result.step} failed ({result.detail})")
    if record.pending_step is not None:
        steps.append(f"{record.pending_step + 1}: pending")
    return [
        target,
        str(record.id),
        f"{record.committed_at:%F %T}",
        record.to_position,
        *counts,
        tables,
        "; ".join(steps),
    ]
