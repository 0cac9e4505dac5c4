import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from tailrace.cli import remote
from tailrace.cli.arguments import JsonOption
from tailrace.cli.output import say, say_json
from tailrace.model.errors import UsageError

_MAX_BYTES = 1 << 20


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Task files.", show_default=False)],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even if an edit adds a table that the source lacks.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Create or change fleet tasks; a new one is stopped. If any file is refused, none is applied."""
    tasks: dict[str, tuple[Path, bytes]] = {}
    for path in files:
        content = _read(path)
        name = _name(path, content)
        if name in tasks:
            raise UsageError(f"{tasks[name][0]} and {path} are both the task {name}.", "Give one another `name`.")
        tasks[name] = path, content
    results = []
    if dry_run or len(tasks) > 1:
        results = [_send(name, *task, dry_run=True, force=force) for name, task in tasks.items()]
    if not dry_run:
        results = [_send(name, *task, dry_run=False, force=force) for name, task in tasks.items()]
    if as_json:
        return say_json(results)
    for result in results:
        change = result["change"]
        if dry_run and change != "unchanged":
            change = f"would be {change}"
        say(f"{result['name']}: {change}")
    if not dry_run and any(result["change"] == "created" for result in results):
        say("A new task is stopped. Next: tailrace start NAME")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the task file {path}: {error.strerror}.") from error
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than a task file may be (1 MiB).", "Name tables by pattern.")
    return content


def _name(path: Path, content: bytes) -> str:
    """The rest is for the server to read, since its variables and files are the ones that count."""
    import yaml

    with suppress(yaml.YAMLError, RecursionError):
        root = yaml.compose(content, yaml.SafeLoader)
        for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
            if key.value == "name" and isinstance(value.value, str):
                return value.value
    return re.sub(r"[^\w .-]|^\W", "_", path.stem)


def _send(name: str, path: Path, content: bytes, dry_run: bool, force: bool) -> Any:
    try:
        return remote.call("PUT", f"/tasks/{remote.segment(name)}", content, dry_run=dry_run, force=force)
    except UsageError as error:
        on_server = f"{name}.yaml"
        if on_server in error.message:
            error.message = error.message.replace(on_server, str(path))
        else:
            error.message = f"{path}: {error.message}"
        raise
