"""A fleet task's own process, from taking its lock to saying how it ended."""

import json
import logging
import os
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from tailrace.engine.local_files import Busy
from tailrace.engine.startup import RunOptions
from tailrace.fleet.policy import Policy
from tailrace.fleet.runners.folder import LOG_BYTES, Folder
from tailrace.model.checkpoint import to_json
from tailrace.model.errors import Stopped, TailraceError, Transient
from tailrace.model.row_values import failure_message
from tailrace.model.secrets import redact
from tailrace.operations import commands
from tailrace.operations.status.report import at_rest

log = logging.getLogger(__name__)


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.now(UTC).isoformat()
        level = record.levelname.lower()
        return json.dumps({"time": moment, "level": level, "message": redact(record.getMessage())[:10_000]})


def run(policy: Policy, path: Path, launch: str, started: Callable[[], None]) -> None:
    folder = Folder(path)
    if not folder.claim():
        return started()
    folder.clear()
    folder.note(pid=os.getpid(), launch=launch)
    handler = RotatingFileHandler(folder.log, maxBytes=LOG_BYTES, backupCount=1)
    handler.setFormatter(_Lines())
    logging.getLogger("tailrace").addHandler(handler)
    logging.getLogger("tailrace").setLevel(logging.INFO)
    task = None
    error = ""
    final = False
    try:
        started()
        task = commands.start(policy.parse(path.read_bytes().decode(), path), RunOptions())
        folder.note(home=str(task.home.folder))
        with task:
            commands.finish(task, until_caught_up=False)
    except Stopped:
        log.info("Stopped.")
    except Exception as failure:
        error = redact(failure_message(failure))
        # The engine has already retried whatever may pass, so what it gives up on needs a person.
        final = isinstance(failure, TailraceError) and not isinstance(failure, Busy | Transient)
        log.error("%s", error)
    status = json.loads(to_json(at_rest(task.status()))) if task else None
    folder.note(ended={"error": error, "final": final}, status=status)
