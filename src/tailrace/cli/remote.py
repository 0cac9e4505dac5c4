"""The fleet's API, for the commands. It needs nothing of the `fleet` extra."""

import os
import ssl
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from tailrace.model.errors import TailraceError, UsageError
from tailrace.model.secrets import conceal

if TYPE_CHECKING:
    import httpx

Report = TypeVar("Report")

PORT = 8470


def configured() -> bool:
    return bool(os.environ.get("TAILRACE_URL") or os.environ.get("TAILRACE_TOKEN"))


def in_fleet(task: str) -> bool:
    """A file wins over a fleet task of the same name."""
    return configured() and "/" not in task and not task.endswith((".yaml", ".yml")) and not _is_file(task)


def _is_file(name: str) -> bool:
    return len(name) < 250 and Path(name).is_file()


@cache
def _client() -> "httpx.Client":
    import httpx

    url = os.environ.get("TAILRACE_URL") or f"http://127.0.0.1:{PORT}"
    token = os.environ.get("TAILRACE_TOKEN", "").strip()
    if not token or not token.isascii() or not token.isprintable():
        raise UsageError(
            "Fleet commands need a token.", "Put one in TAILRACE_TOKEN; `tailrace serve` prints the first."
        )
    conceal(token)
    try:
        if httpx.URL(url).scheme not in ("http", "https"):
            raise httpx.InvalidURL(url)
    except httpx.InvalidURL:
        raise UsageError("TAILRACE_URL is not a URL.", f"Write it as http://127.0.0.1:{PORT}.") from None
    return httpx.Client(
        base_url=f"{url.rstrip('/')}/api/v1",
        headers={"Authorization": f"Bearer {token}"},
        # A verification may take hours.
        timeout=httpx.Timeout(None, connect=10),
        verify=ssl.create_default_context(),
        trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),
    )


def segment(name: str) -> str:
    if not name or "/" in name or name.startswith("."):
        raise UsageError(f"`{name}` is not a name.", "Use letters, digits, spaces and _ . -")
    return quote(name, safe="", errors="replace")


def call(method: str, path: str, content: bytes | None = None, **parameters: Any) -> Any:
    import httpx

    client = _client()
    given = {name: value for name, value in parameters.items() if value is not None}
    try:
        response = client.request(method, path, content=content, params=given)
    except httpx.HTTPError as error:
        fix = "Start it with `tailrace serve`, or correct TAILRACE_URL."
        if "CERTIFICATE" in str(error):
            fix = "Name its authority's certificate in SSL_CERT_FILE."
        raise TailraceError(f"Cannot reach the fleet at {client.base_url.join('/')}: {error}", fix) from error
    try:
        answer = response.json() if response.status_code != 204 else None
        if answer is None or response.is_success:
            return answer
        kind = UsageError if answer["exit_status"] == UsageError.exit_status else TailraceError
        raise kind(answer["message"], answer["fix"])
    except (ValueError, KeyError, TypeError):
        message = f"{client.base_url.join('/')} answered with status {response.status_code}, and not as Tailrace does."
        raise TailraceError(message, "Check TAILRACE_URL.") from None


def warn_of_catching_up(task: str) -> None:
    """Comes before a command for which the server runs a stopped task, since only the server's log would say so."""
    from tailrace.operations.commands import CATCHES_UP
    from tailrace.operations.status.report import State

    if call("GET", f"/tasks/{segment(task)}")["state"] in (State.STOPPED, State.FAILED):
        print(CATCHES_UP, file=sys.stderr, flush=True)


def ask(kind: type[Report], method: str, task: str, what: str, **parameters: Any) -> Report:
    """A report on a fleet task, of the type that a task file would have given."""
    import json

    from tailrace.model.checkpoint import from_json

    return from_json(kind, json.dumps(call(method, f"/tasks/{segment(task)}/{what}", **parameters)))
