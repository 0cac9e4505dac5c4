"""Turns SIGINT and SIGTERM into `Stopped`, in a process of our own."""

import signal

from tailrace.model.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_on_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, _interrupt)


def _interrupt(*_: object) -> None:
    # A second signal must not cut the clean stop short.
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise Stopped
