"""What the API does with a task. Each runs in a process of its own, and returns what the command prints as JSON."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tailrace.engine.startup import RunOptions
from tailrace.fleet.masking import masked, place, unmasked
from tailrace.fleet.policy import Policy
from tailrace.fleet.runners import drafts
from tailrace.fleet.task_values import rewritten
from tailrace.model.checkpoint import to_json
from tailrace.model.errors import UsageError
from tailrace.model.secrets import redact
from tailrace.model.settings import TaskSettings
from tailrace.operations import commands, offline
from tailrace.operations.check.check import check
from tailrace.operations.cycles import CycleLists, CycleRequest
from tailrace.operations.quarantine import ExceptionLists, Page
from tailrace.operations.status import alerts
from tailrace.operations.status.report import at_rest

_MAX_TAGS = 100
_MAX_TAG_LENGTH = 100


def perform(job: str, policy: Policy, text: str, path: Path, arguments: dict[str, Any]) -> Any:
    stored = ""
    if "stored" in arguments:
        stored = arguments.pop("stored")
        text = unmasked(text, stored)
    if job == "admit":
        return _admit(policy, text, path, stored if arguments["keep_comments"] else "")
    if job == "mistyped_tables":
        return drafts.mistyped_tables(policy.parse(text, path), policy.parse(stored, path))
    return _JOBS[job](policy.parse(text, path), **arguments)


def _admit(policy: Policy, text: str, path: Path, commented: str) -> dict[str, Any]:
    """What the catalog keeps of a valid task. It takes the comments and layout of `commented`, an earlier text."""
    settings = policy.parse(text, path)
    alerts.require_sendable(settings)
    try:
        json.dumps(settings.model_dump(), default=str, ensure_ascii=False).encode()
    except UnicodeError:
        raise UsageError("The task holds half of a surrogate pair.", "Write the character itself.") from None
    if len(settings.tags) > _MAX_TAGS or any(len(tag) > _MAX_TAG_LENGTH for tag in settings.tags):
        raise UsageError(f"A task may have {_MAX_TAGS} tags, of {_MAX_TAG_LENGTH} characters each.")
    if commented:
        text = rewritten(commented, text)
    summary = {
        # A tag that happens to equal a password must still match, or a bulk stop would pass the task over.
        "tags": list(dict.fromkeys(tag if tag in text else redact(tag) for tag in settings.tags)),
        "source": place(settings.source.url),
        "targets": {name: place(target.url) for name, target in settings.targets.items()},
        "launch_digest": _launch_digest(settings),
    }
    return {"text": text, "shown": masked(text), "summary": summary}


def _launch_digest(settings: TaskSettings) -> str:
    """Of what a running task cannot change. That includes a password, so the hash is a slow one."""
    rules = {name: str(target.on_conflict) for name, target in settings.targets.items() if target.on_conflict}
    fixed = json.dumps([settings.source.url, settings.source.model_extra, rules], sort_keys=True)
    return hashlib.scrypt(fixed.encode(), salt=settings.name.encode(), n=1024, r=8, p=1).hex()[:16]


def _plain(report: object, kind: Any = None) -> Any:
    return json.loads(to_json(report, kind))


def _catch_up(settings: TaskSettings, origin: str) -> Any:
    with commands.start(settings, RunOptions(bounded=True, origin=origin)) as task:
        commands.finish(task, until_caught_up=True)
    return _plain(at_rest(task.status()))


_JOBS: dict[str, Callable[..., Any]] = {
    "check": lambda settings: check(settings).as_dict(),
    "status": lambda settings: _plain(commands.status(settings)),
    "verify": lambda settings, **how: _plain(commands.verify(settings, **how)),
    "reload": lambda settings, **how: _plain(commands.reload(settings, **how)),
    "cycles": lambda settings, **how: _plain(commands.cycles(settings, CycleRequest(**how)), CycleLists),
    "diagnose": lambda settings: _plain(commands.diagnose(settings)),
    "exceptions": lambda settings, **how: _plain(commands.exceptions(settings, **how), ExceptionLists),
    "quarantined": lambda settings, **how: _plain(commands.quarantined(settings, Page(**how))),
    "retry_quarantined": lambda settings, **how: _plain(commands.retry_quarantined(settings, Page(**how))),
    "purge": lambda settings, **how: _plain(commands.purge(settings, **how)),
    "catch_up": _catch_up,
    "create_tables": offline.create_tables,
    "cutover": lambda settings: _plain(commands.cutover(settings)),
    "drop": offline.drop,
    "notify_stopped": alerts.notify_stopped,
    "survey": drafts.survey,
    "preview": drafts.preview,
    "check_draft": drafts.check_with_rows,
}
