"""Keeps the patches that worlds of threads need in place from one marked test to the next.

Putting them in and taking them out costs more than the rest of a small test. They pass through outside a
rank, and hold nothing of any world's.
"""

import contextlib

from pgworld.hosts.hooks import hooks
from pgworld.scheduler import floor


def prepare_for_threads() -> contextlib.ExitStack:
    """Call this before fixtures are set up, so that what they patch and restore lies on top."""
    with contextlib.ExitStack() as undo:
        with floor:
            hooks.acquire(strict_checks=False)
        undo.callback(_release)
        return undo.pop_all()


def _release() -> None:
    with floor:
        hooks.release()
