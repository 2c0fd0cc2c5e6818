"""Hands the turn over on one core: waking an idle core costs three times as much."""

import contextlib
import ctypes
import os
import sys

from pgworld.scheduler.strand import Strand

_LINUX = sys.platform == "linux"
_current_core = ctypes.PyDLL(None).sched_getcpu if _LINUX else None


class Cores:
    def __init__(self) -> None:
        self._allowed = os.sched_getaffinity(0) if _LINUX else set()
        self._steer = len(self._allowed) > 1

    def enlist(self) -> None:
        """Stop this thread, when woken, from pushing aside its waker, which still holds the GIL."""
        if _LINUX and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def pull(self, strand: Strand) -> None:
        """Make `strand` wake on this core."""
        if self._steer and _current_core and (core := _current_core()) != strand.pinned_to:
            try:
                os.sched_setaffinity(strand.native_id, (core,))
                strand.pinned_to = core
            except OSError:
                self._steer = False

    def release(self, strand: Strand) -> None:
        """Leave no pin for the strand's own threads and processes to inherit."""
        if strand.pinned_to is not None:
            strand.pinned_to = None
            os.sched_setaffinity(strand.native_id, self._allowed)
