"""Sends a task's alerts: once when a condition begins to hold, and once when it ends."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tailrace.engine.local_files import Home
from tailrace.model.errors import UsageError, how_to_install
from tailrace.model.secrets import redact
from tailrace.model.settings import Alert, TaskSettings

log = logging.getLogger(__name__)

_RESEND_SECONDS = 30


def _messenger(alert: Alert) -> Any:
    try:
        import apprise
    except ModuleNotFoundError:
        raise UsageError("Alerts need the module apprise.", how_to_install("fleet")) from None
    messenger = apprise.Apprise()
    if not messenger.add(alert.notify):
        fix = "Write an apprise URL, such as slack://, mailtos:// or jsons://host/path."
        raise UsageError(f"The `notify` of the alert `{alert.when}` is not a URL that can be sent to.", fix)
    return messenger


def require_sendable(settings: TaskSettings) -> None:
    for alert in settings.alerts:
        _messenger(alert)


def notify_stopped(settings: TaskSettings, reason: str) -> None:
    """Also for a process that died without a word."""
    Alerts(Home.of(settings)).send_stopped(settings, reason)


class Alerts:
    """Which alerts are firing is kept on disk, so that a restart repeats none."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = home.folder / "alerts.json"
        self._failed_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def send_stopped(self, settings: TaskSettings, reason: str) -> None:
        self.update(settings, lambda alert: reason if alert.condition == "stopped" else None)

    def update(self, settings: TaskSettings, finding: Callable[[Alert], str | None]) -> None:
        """`finding` says why a condition holds. It is empty if it does not, and None if that cannot be told now."""
        with self._lock:
            firing: set[str] = set()
            with suppress(OSError, ValueError):
                firing = set(json.loads(self._path.read_bytes()))
            for index, alert in enumerate(settings.alerts):
                earlier_alike = sum(other.when == alert.when for other in settings.alerts[:index])
                key = f"{alert.when} #{earlier_alike}"
                found = finding(alert)
                has_changed = found is not None and bool(found) != (key in firing)
                if has_changed and self._send(settings, alert, key, found or ""):
                    firing ^= {key}
                    with suppress(OSError):
                        self._home.write(self._path, json.dumps(sorted(firing)))

    def _send(self, settings: TaskSettings, alert: Alert, key: str, found: str) -> bool:
        if time.monotonic() - self._failed_at.get(key, -math.inf) < _RESEND_SECONDS:
            return False
        title = f"Tailrace task {settings.name}: {alert.when} {'is firing' if found else 'has cleared'}"
        body = redact(found) or "The condition no longer holds."
        kind = "failure" if found else "success"
        if _messenger(alert).notify(body, title, kind, body_format="text"):
            log.info("Alert sent. %s.", title)
            return True
        self._failed_at[key] = time.monotonic()
        log.warning("The alert `%s` could not be sent. Check its `notify` URL.", alert.when)
        return False
