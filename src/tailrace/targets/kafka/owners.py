"""Keeps a task off the topics that another task writes."""

import time
from collections.abc import Collection, Mapping

from tailrace.model.errors import Problem
from tailrace.targets.kafka import status
from tailrace.targets.kafka.settings import OWNERS_TOPIC
from tailrace.targets.kafka.topic_reader import TopicReader

_FRESH_SECONDS = 2
"""A task that starts asks about each of its topics in turn, and one reading answers them all."""


class Owners:
    def __init__(self, reader: TopicReader, ours: status.Claim) -> None:
        self._reader = reader
        self._ours = ours
        self._entries: Mapping[str, bytes] = {}
        self._fresh_until = 0.0

    def rivals(self, topics: Collection[str]) -> dict[str, str]:
        """For those of these topics that are not ours to write, the task that has claimed each."""
        self._read()
        return self._rivals(topics)

    def recent_rival(self, topic: str) -> str | None:
        if time.monotonic() >= self._fresh_until:
            self._read()
        return self._rivals([topic]).get(topic)

    def _read(self) -> None:
        self._entries = self._reader.latest(OWNERS_TOPIC)
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def _rivals(self, topics: Collection[str]) -> dict[str, str]:
        claims = status.claims(OWNERS_TOPIC, self._entries, topics)
        return {topic: claim.task for topic, claim in claims.items() if claim != self._ours}


def taken(topic: str, rival: str) -> Problem:
    fix = (
        f"If this is that task and its file was renamed, add `name: {rival}` to the file. "
        f"Otherwise change the target's `topic`. If task {rival} is no longer needed, `tailrace drop` frees its topics."
    )
    return Problem(f"Topic {topic} belongs to task {rival}.", fix)
