import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tailrace.cli.output import say


def command(seconds: Annotated[float, typer.Option(min=0, help="How long to write and stream.")] = 10) -> None:
    """Replicate throwaway local data, live, and verify it."""
    from tailrace.cli.task import status, verify
    from tailrace.cli.task.live import showing
    from tailrace.cli.tools.demo_shop import throwaway_shop
    from tailrace.engine.startup import RunOptions
    from tailrace.operations import commands
    from tailrace.taskfile import read_task

    with tempfile.TemporaryDirectory(prefix="tailrace-demo-") as place, throwaway_shop(Path(place)) as shop:
        os.environ["TAILRACE_HOME"] = f"{place}/home"
        path = Path(place, "demo.yaml")
        path.write_text(f"source: {shop.url}\ntarget: duckdb:///copy.duckdb\n", "utf-8")
        say(
            f"Replicating a throwaway {shop.engine} database into DuckDB. The whole task file is:", "", path.read_text()
        )
        sys.stdout.flush()
        settings = read_task(path)
        with commands.start(settings, RunOptions(bounded=True)) as task:
            with showing(task) if sys.stderr.isatty() else nullcontext():
                task.catch_up(task.context.first_mark)
                deadline = time.monotonic() + seconds
                transactions = 0
                while not transactions or time.monotonic() < deadline:
                    shop.trade()
                    transactions += 1
                    time.sleep(0.005)
                verification = commands.verify(settings)
            say(f"\nThe shop committed {transactions:,} transactions while the task ran.\n")
            status.show(task.status())
    say("")
    verify.show(verification)
    raise typer.Exit(verification.exit_status)
