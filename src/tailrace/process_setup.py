"""Keeps a task's own process small and quick to start."""

import ctypes
import os
import platform
import sys
import warnings

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_ARROW_POOL = "ARROW_DEFAULT_MEMORY_POOL"
_M_ARENA_MAX = -8
_ARENAS = 2


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def make_process_lean() -> None:
    """Call this before any other use of Arrow, and only in a process of our own."""
    _spare_arenas()
    _spare_blas_threads()
    _spare_arrow_pool()
    _spare_pandas()
    # SQLAlchemy warns of each column type that it does not know. Such a column is read as text.
    warnings.filterwarnings("ignore", "Did not recognize type")


def _spare_arenas() -> None:
    """glibc gives each thread an arena, which keeps tens of MB once freed. Every reconnection would fill another."""
    if "MALLOC_ARENA_MAX" not in os.environ and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, _ARENAS)


def _spare_blas_threads() -> None:
    """NumPy's linear algebra would start a thread per core, each of which spins for a tenth of a second."""
    if _BLAS_THREADS not in os.environ:
        os.environ[_BLAS_THREADS] = "1"
        import numpy  # noqa: F401

        del os.environ[_BLAS_THREADS]


def _spare_arrow_pool() -> None:
    """Arrow's own allocator keeps 50 to 80 MB that it has freed, which NumPy and the drivers cannot use."""
    if _ARROW_POOL not in os.environ and platform.libc_ver()[0] == "glibc":
        os.environ[_ARROW_POOL] = "system"
        import pyarrow as pa

        pa.default_memory_pool()
        del os.environ[_ARROW_POOL]


def _spare_pandas() -> None:
    """Arrow imports pandas, where it is installed, just to recognise its types: half a second and 30 MB.

    pandas can still be imported afterwards.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([], pa.int8()).to_numpy()
    finally:
        sys.meta_path.remove(finder)
