"""tqdm's lock is the whole process's, and stays held if a rank is stopped while it draws a bar."""

import contextlib
import sys
from typing import Any


def _locks() -> list[Any]:
    kind = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    return [lock for name in ("th_lock", "mp_lock") if (lock := getattr(kind, name, None))]


def left_locked() -> bool:
    for lock in _locks():
        if not lock.acquire(False):
            return True
        lock.release()
    return False


def unlock() -> None:
    """On a rank, since only the thread that holds a lock can release it."""
    for lock in _locks():
        with contextlib.suppress(RuntimeError, AssertionError):  # This thread does not hold it, or no longer.
            while True:
                lock.release()
