"""Sizes and waits that follow from what is measured."""

import os

CYCLE_BYTES = 64 << 20
"""A cycle without a window ends at the first transaction boundary past this."""
WRITE_BYTES = 16 << 20
"""How much a cycle gathers before it writes."""


def linger(rows_last_read: int) -> float:
    """Reads are short while changes trickle, and long when they pour: decoding costs per read, not per row."""
    return min(max(rows_last_read * 50e-6, 0.002), 0.25)


def load_threads() -> int:
    return min(max(os.cpu_count() or 2, 2), 8)


def review_interval(seconds_last_review: float) -> float:
    """Reading the catalog takes at most a twentieth of the time."""
    return max(2, 20 * seconds_last_review)
