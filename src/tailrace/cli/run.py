import logging
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from tailrace.cli.arguments import SUSPENDED, TaskArgument, load_task
from tailrace.cli.output import configure_logging, say
from tailrace.model.errors import Stopped, UsageError

log = logging.getLogger(__name__)


def command(
    task: TaskArgument,
    until_caught_up: Annotated[
        bool, typer.Option("--until-caught-up", help="Exit once all that was committed before is on every target.")
    ] = False,
    origin: Annotated[
        str, typer.Option("--from", metavar="POSITION|TIME|now", help="Start there, with no load.", show_default=False)
    ] = "",
    standby: Annotated[
        bool, typer.Option("--standby", help="Wait for the running copy to end, then take over.")
    ] = False,
    schema_only: Annotated[bool, typer.Option("--schema-only", help="Only create the target's tables.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Log as JSON lines.")] = False,
) -> None:
    """Load, then stream until stopped. Follows valid edits to the task file."""
    configure_logging(as_json)
    if schema_only and (origin or standby):
        raise UsageError("--schema-only reads no log, so it goes with neither --from nor --standby.")
    try:
        if schema_only:
            from tailrace.engine.maintenance import create_tables

            return say(*(f"Created {table}." for table in create_tables(load_task(task))))
        _run(task, until_caught_up, origin, standby, sys.stderr.isatty() and not as_json)
    except Stopped:
        if until_caught_up or schema_only:
            raise
        log.info("Stopped.")


def _run(path: str, until_caught_up: bool, origin: str, standby: bool, on_terminal: bool) -> None:
    from tailrace.cli.live import showing
    from tailrace.engine import operations
    from tailrace.engine.startup import Start

    how = Start(bounded=until_caught_up, standby=standby, origin=origin)
    with operations.start(load_task(path), how) as task, showing(task) if on_terminal else nullcontext():
        operations.finish(task, until_caught_up)
    suspended = task.status().suspended
    for target, name, table in suspended:
        log.error("Caught up, but %s is suspended on %s. %s", name, target, table.reason)
    if suspended:
        raise typer.Exit(SUSPENDED)
    log.info("Caught up.")
