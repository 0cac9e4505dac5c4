import json
import os
import re
import shlex
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote

import typer

from tailrace.cli.output import safe, say
from tailrace.model.errors import UsageError
from tailrace.model.secrets import SECRET_PARAMETER

if TYPE_CHECKING:
    from tailrace.model.errors import Problem
    from tailrace.model.schema import Table

_PARAMETER = re.compile(rf"([?&;]({SECRET_PARAMETER})=)(?!\$\{{)([^&;]+)", re.IGNORECASE)
# A port is no password, though an @ follows among the parameters.
_LOGIN = re.compile(r"(://[^/:@]*:)(?!\$\{|\d+(?:/[^@?]*)?\?\w+=)(.+?)(?=@[^@]*(?:\?\w+=|$))")
_ADVICE = """
# An entry can also filter and reshape its table:
#  - name: public.accounts
#    where: region = 'EU'
#    exclude: [pin]
#    derive: {email: md5(email)}
# A pattern such as public.order_* also takes tables that are made later.

# on_bad_row: suspend          # or stop, quarantine
# on_schema_change: follow     # or keep, suspend
"""


def command(
    source: Annotated[str, typer.Argument(help="The source's URL.")],
    target: Annotated[str, typer.Argument(help="The target's URL.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the source database's name, with .yaml.")
    ] = None,
) -> None:
    """Write a commented task file from what the source has. A password goes into a variable, not into the file."""
    from tailrace.model.source import Need
    from tailrace.task_connectors import create_source
    from tailrace.taskfile import parse_task

    urls: dict[str, str] = {}
    secrets: dict[str, str] = {}
    for role, url in (("source", source), ("target", target)):
        urls[role], moved = without_secrets(url, role)
        secrets |= moved
    database = urls["source"].partition("?")[0].partition("://")[2].partition("/")[2]
    name = re.sub(r"[^\w-]+", "_", Path(database).stem).strip("_-")
    path = output or Path(f"{name or 'task'}.yaml")
    if path.exists():
        raise UsageError(f"{path} already exists.", "Name another file with --output.")
    os.environ.update(secrets)
    urls = {role: _relative_to(path.parent, url) for role, url in urls.items()}
    text = "".join(
        f"{role}:\n  url: {json.dumps(url, ensure_ascii=False)}\n{_HINTS[role]}\n" for role, url in urls.items()
    )
    with closing(create_source(parse_task(text, path))) as connected:
        tables = connected.tables()
        problems = connected.check([Need(table, table.layout) for table in tables])
    listed = "".join(_entry(table, [p for p in problems if p.table == str(table.name)]) for table in tables)
    try:
        path.write_text(f"version: 1\n\n{text}{'tables:' if tables else '# tables:'}\n{listed}{_ADVICE}", "utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.", "Name another file with --output.") from error
    noun = "table" if len(tables) == 1 else "tables"
    say(f"Wrote {path}, with {len(tables):,} {noun}.")
    say(*(f"It holds no secret: set the variable {name}." for name in secrets))
    say(f"Next: tailrace check {shlex.quote(str(path))}, then tailrace run {shlex.quote(str(path))}")


_HINTS = {
    "source": "  # prepare: auto              # lets the task alter tables as `tailrace check` describes\n",
    "target": "  # mode: mirror               # or soft_delete, history, changes\n"
    "  # on_existing: refuse        # or replace, repair: for a table that already has rows\n",
}


def without_secrets(url: str, role: str) -> tuple[str, dict[str, str]]:
    """The URL, and the variables that it now refers to."""
    secrets = {}

    def moved(what: str, secret: str) -> str:
        name = f"{role}_{what}".upper().replace(".", "_")
        secrets[name] = secret
        return f"${{{name}}}"

    url = _PARAMETER.sub(lambda match: match[1] + moved(match[2], match[3]), url)
    # Only a password before the @ is encoded again when it is put back.
    return _LOGIN.sub(lambda match: match[1] + moved("password", unquote(match[2])), url, 1), secrets


def _relative_to(folder: Path, url: str) -> str:
    """The command's paths start in the working folder, and a task file's in its own."""
    match = re.fullmatch(r"((?:sqlite|duckdb):///)([^/].*)", url)
    return match[1] + os.path.relpath(match[2], folder) if match else url


def _entry(table: "Table", problems: list["Problem"]) -> str:
    name = str(table.name).replace("${", "$${")
    facts = [f"key {', '.join(table.key)}" if table.key else "no key"]
    if table.estimated_rows:
        facts.append(f"about {table.estimated_rows:,} rows")
    facts += [problem.message for problem in problems]
    spelled = name if re.fullmatch(r"\w[\w.]*", name) else json.dumps(name, ensure_ascii=False)
    return f"  - {spelled:<26} # {' '.join(safe('; '.join(facts)).split())}\n"
