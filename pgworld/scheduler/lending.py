"""Between runs, ranks' background threads run only while the caller waits.

They need their rank's state in place, which must not happen while the caller's own code runs. Without this,
a caller that waits for one of them would wait for ever.
"""

import os
import threading
import time
from collections.abc import Callable

Borrower = Callable[[Callable[[], bool]], bool]
"""Runs a world's threads until a condition holds, or none can go on. Returns whether any could."""
_SLICE_SECONDS = 0.1


class _Local(threading.local):
    def __init__(self) -> None:
        self.borrowers: set[Borrower] = set()
        self.paused = False


local = _Local()
os.register_at_fork(after_in_child=lambda: local.borrowers.clear())


def wanted() -> bool:
    return bool(local.borrowers) and not local.paused


def lend(done: Callable[[], bool], timeout: float | None) -> float | None:
    """Returns what is left of the timeout."""
    end = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not done() and time.monotonic() < end:
        until = min(end, time.monotonic() + _SLICE_SECONDS)
        if not any([borrow(lambda: done() or time.monotonic() >= until) for borrow in list(local.borrowers)]):  # noqa: B023, C419
            break
    return None if timeout is None else max(end - time.monotonic(), 0)
