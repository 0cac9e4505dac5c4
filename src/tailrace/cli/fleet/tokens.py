from typing import Annotated

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption
from tailrace.cli.output import say, say_grid, say_json
from tailrace.model.errors import UsageError


def command(
    add: Annotated[str | None, typer.Option(metavar="NAME", help="Make a token, and print it this once.")] = None,
    role: Annotated[str, typer.Option("--role", metavar="ROLE", help="viewer, operator or admin.")] = "viewer",
    revoke: Annotated[str | None, typer.Option(metavar="NAME", help="End a token.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List, add or revoke the fleet's tokens."""
    if add and revoke:
        raise UsageError("Give --add or --revoke, not both.")
    if add:
        issued = remote.call("POST", f"/tokens/{remote.segment(add)}", role=role)
        return say_json(issued) if as_json else say(issued["token"])
    if revoke:
        remote.call("DELETE", f"/tokens/{remote.segment(revoke)}")
    tokens = remote.call("GET", "/tokens")
    if as_json:
        return say_json(tokens)
    say_grid(["name", "role", "created"], ([token["name"], token["role"], token["created_at"]] for token in tokens))
