"""Reads the small topics that Tailrace keeps, and finds out whether others hold any message."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from confluent_kafka import Consumer, Message, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    TopicMetadata,
)

from tailrace.targets.kafka.cluster import Cluster
from tailrace.targets.kafka.errors import translate, translating
from tailrace.targets.kafka.settings import Settings, create_client

Place = tuple[str, int]
"""A topic and a partition."""

_SETTLE_SECONDS = 2


class TopicReader:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings = settings
        self._cluster = cluster

    def latest(self, topic: str, certain: bool = False) -> dict[str, bytes]:
        """The last committed value of each key. Unless `certain`, it does not wait long for an open transaction."""
        found = {(m.key() or b"").decode(errors="replace"): m.value() for m in self.messages(topic, certain)}
        return {key: value for key, value in found.items() if value is not None}

    def messages(self, topic: str, certain: bool = False) -> Iterator[Message]:
        """Of a control topic, which uses only its first partition."""
        return self._read({(topic, 0)} if self._cluster.topic(topic) else set(), certain)

    def occupied(self, topics: Sequence[TopicMetadata]) -> set[str]:
        """Those with a committed message."""
        found = set()
        unread = {(str(topic.topic), number) for topic in topics for number in topic.partitions}
        for message in self._read(unread, certain=False):
            found.add(str(message.topic()))
            unread -= {place for place in unread if place[0] in found}
        return found

    def _read(self, unread: set[Place], certain: bool) -> Iterator[Message]:
        """Empties `unread` as partitions end; the caller may take some out too.

        Markers reach a topic a moment after their commit has returned, so it waits a little for them.
        """
        if not unread:
            return
        doing = f"read topic {min(unread)[0]}"
        assigned = set(unread)
        ends: dict[Place, int] = {}
        with (
            translating(doing, f"Read on topic {min(unread)[0]}"),
            closing(create_client(Consumer, self._settings.consumer())) as consumer,
        ):
            # Asked for the beginning before it knows a partition's leader, the consumer pauses for half a second.
            consumer.assign([TopicPartition(*place, 0) for place in unread])
            while unread:
                settled_at = time.monotonic() + _SETTLE_SECONDS
                for _ in self._cluster.patiently(doing):
                    if (message := consumer.poll(0.1)) is not None:
                        break
                    if not certain and unread <= ends.keys() and time.monotonic() > settled_at:
                        return
                assert message is not None
                error = message.error()
                place = (str(message.topic()), message.partition() or 0)
                if error is None:
                    if place in unread:
                        yield message
                elif error.name() == "GROUP_AUTHORIZATION_FAILED":
                    # The client looks for its group's coordinator, but we join no group.
                    continue
                elif error.name() != "_PARTITION_EOF":
                    topic = message.topic() or min(unread)[0]
                    raise translate(error, f"read topic {topic}", f"Read on topic {topic}")
                elif place in unread:
                    _, high = consumer.get_watermark_offsets(TopicPartition(*place), cached=True)
                    if (message.offset() or 0) >= ends.setdefault(place, high):
                        unread.remove(place)
                if unread and len(assigned) > len(unread):
                    consumer.pause([TopicPartition(*place) for place in assigned - unread])
                    assigned = set(unread)
