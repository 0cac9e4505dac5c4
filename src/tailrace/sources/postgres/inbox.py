"""Messages of the log that have arrived, and the chunks that they make."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tailrace.model.batch import Batch, Chunk
from tailrace.model.position import Position
from tailrace.sources.postgres.pgoutput import Decoded, Decoder, ReadName, lsn_of, mark

Finish = Callable[[Decoded], list[Batch]]
"""Completes the batches of one read."""


class Inbox:
    """`header` is the number of bytes that wrap each of pgoutput's messages."""

    def __init__(self, header: int, read_name: ReadName, after: Position, timeline: str, finish: Finish) -> None:
        self._decoder = Decoder(header, read_name)
        self._timeline = timeline
        self._finish = finish
        self.buffer = bytearray()
        self.ends = [0]
        self.received = lsn_of(after.mark)

    @property
    def position(self) -> Position:
        return Position(mark(self.received), self._timeline)

    def take(self) -> Chunk:
        """Messages that cannot be decoded without those to come are kept."""
        buffer = self.buffer
        ends = self.ends
        decoded = self._decoder.decode(buffer, np.array(ends[:-1], np.int64))
        self.buffer = buffer[ends[decoded.used] : ends[-1]]
        self.ends = [end - ends[decoded.used] for end in ends[decoded.used :]]
        chunk = Chunk(self._finish(decoded))
        if decoded.lsn is None:
            return chunk
        self.received = max(self.received, decoded.lsn)
        return replace(chunk, position=self.position)
