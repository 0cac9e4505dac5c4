"""Keeps a task's own process small and quick to start."""

import sys


def spare_pandas() -> None:
    """Arrow imports pandas, where it is installed, just to recognise its types: half a second and 30 MB.

    Call this before any other use of Arrow, and only in a process of our own. pandas can still be imported.
    """
    if "pandas" not in sys.modules:
        import pyarrow as pa

        sys.modules["pandas"] = None  # type: ignore[assignment]
        try:
            pa.array([], pa.string())
        finally:
            del sys.modules["pandas"]
