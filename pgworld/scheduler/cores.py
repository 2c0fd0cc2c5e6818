"""Hands the turn over on one core: waking an idle core costs three times as much."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

from pgworld.scheduler.strand import Strand

_LINUX = sys.platform == "linux"
_current_core = ctypes.PyDLL(None).sched_getcpu if _LINUX else None
_affinity = os.sched_getaffinity if _LINUX else lambda _: set()
_QUICK_SECONDS = 0.002
_QUICK_TURNS = 8


class Cores:
    def __init__(self) -> None:
        self._allowed = _affinity(0)
        self._steer = len(self._allowed) > 1

    @contextlib.contextmanager
    def staying_put(self) -> Iterator[None]:
        """Threads that are started in this block begin on this core."""
        with contextlib.ExitStack() as undo:
            if self._steer and _current_core:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, (_current_core(),))
                    undo.callback(os.sched_setaffinity, 0, self._allowed)
            yield

    def enlist(self, strand: Strand) -> None:
        """Stop this thread, when woken, from pushing aside its waker, which still holds the GIL."""
        if self._steer and _current_core and len(inherited := _affinity(0)) == 1:
            (strand.pinned_to,) = inherited
        if _LINUX and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def pull(self, strand: Strand) -> None:
        """Make `strand` wake on this core."""
        if (
            self._steer
            and _current_core
            and strand.native_id
            and (core := _current_core()) != strand.pinned_to
        ):
            try:
                os.sched_setaffinity(strand.native_id, (core,))
                strand.pinned_to = core
            except OSError:
                self._steer = False

    def wake_up(self, strand: Strand, last_turn_seconds: float) -> None:
        """In a tight loop of collectives the two system calls would cost a fifth of the time, so stay put."""
        strand.quick_turns = strand.quick_turns + 1 if last_turn_seconds < _QUICK_SECONDS else 0
        if strand.quick_turns < _QUICK_TURNS:
            self.release(strand)

    def release(self, strand: Strand) -> None:
        """Leave no pin for the strand's own threads and processes to inherit."""
        if strand.pinned_to is not None:
            strand.pinned_to = None
            with contextlib.suppress(OSError):
                os.sched_setaffinity(strand.native_id, self._allowed)
