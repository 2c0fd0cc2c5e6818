"""Two adjustments to native runtimes, for many threads that do large work in turn."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable

_LARGEST_HEAP_BLOCK = 31 << 20
_SOFT_PAUSE = 1


@functools.cache
def _pause_openmp() -> Callable[[int], int] | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    return None


def dismiss_team() -> None:
    """End this thread's OpenMP workers.

    Once there are more workers than cores, GNU OpenMP puts them to sleep after every operator, and
    waking them costs more than starting one team for each turn.
    """
    if pause := _pause_openmp():
        pause(_SOFT_PAUSE)


@functools.cache
def keep_freed_memory() -> None:
    """Until glibc has seen a large block freed, it returns memory to the system and faults it in again."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_LARGEST_HEAP_BLOCK))))
