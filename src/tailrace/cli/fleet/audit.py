from typing import Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption
from tailrace.cli.output import say_grid, say_json


def command(
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many to list.")] = 50, as_json: JsonOption = False
) -> None:
    """List who did what in the fleet, newest first."""
    actions = remote.call("GET", "/audit", limit=limit)
    if as_json:
        return say_json(actions)
    columns = ["time", "who", "address", "action", "status", "detail"]
    say_grid(columns, ([action[column] for column in columns] for action in actions))
