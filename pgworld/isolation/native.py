"""Two adjustments to native runtimes, for many threads that do large work in turn."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Callable

from pgworld.scheduler.probes import started_afresh

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_HEAP_BYTES = 64 << 20
_USUAL_PAD = 128 << 10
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


def dismiss_callers_team() -> None:
    """The idle workers of the thread that runs the world count against the cores too.

    A forked process inherits a team without its threads, and would wait for them for ever.
    """
    if started_afresh(os.getpid()):
        dismiss_team()


def keep_freed_memory() -> Callable[[], None]:
    """glibc gives a thread's freed memory back to the system, and the next step faults it in again.

    Returns how to stop. The thresholds are then those that glibc reaches by itself in any torch program.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        return lambda: None
    libc = ctypes.CDLL(None)

    def set_limits(pad: int, trim: int) -> None:
        for parameter, value in (
            (_TOP_PAD, pad),
            (_TRIM_THRESHOLD, trim),
            (_MMAP_THRESHOLD, _HEAP_BYTES // 2),
        ):
            libc.mallopt(parameter, value)

    def stop() -> None:
        set_limits(_USUAL_PAD, _HEAP_BYTES)
        libc.malloc_trim(0)

    set_limits(_HEAP_BYTES, 4 * _HEAP_BYTES)
    return stop
