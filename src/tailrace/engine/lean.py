"""Keeps a task's own process small and quick to start."""

import sys


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def spare_pandas() -> None:
    """Arrow imports pandas, where it is installed, just to recognise its types: half a second and 30 MB.

    Call this before any other use of Arrow, and only in a process of our own. pandas can still be imported.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([], pa.int8()).to_numpy()
    finally:
        sys.meta_path.remove(finder)
