"""Shows the standard library's ways of waiting to the scheduler.

The supervisor would find these waits by itself, but only after some milliseconds, and in no fixed order.
"""

import time
from collections.abc import Callable
from typing import Any

from pgworld.patching import Patches
from pgworld.scheduler import lending, threads
from pgworld.scheduler.strand import Strand, Wait, at_prompt, local


def install(patches: Patches) -> None:
    patches.wrap("time:sleep", sleep)
    patches.wrap("threading:Condition.wait", wait_for_condition)
    patches.wrap("threading:Thread.__init__", threads.init_thread)
    patches.wrap("threading:Thread.start", threads.start_thread)
    patches.wrap("_thread:start_new_thread", threads.start_bare_thread)
    patches.wrap("threading:Thread.join", threads.join_thread)
    patches.wrap_once_imported("pdb:Pdb.interaction", _debug)


def sleep(original: Callable[[float], None], seconds: float) -> None:
    strand = local.strand
    if strand is None and lending.wanted() and seconds > 0:
        return original(lending.lend(bool, seconds) or 0)
    if strand is None or strand.held or not seconds >= 0:
        return original(seconds)
    if seconds == 0:
        return strand.scheduler.poll(strand)
    end = time.monotonic() + seconds
    strand.scheduler.wait_until(strand, bool, Wait.TIME, "sleeps", seconds)
    return original(max(end - time.monotonic(), 0)) if strand.released else None


class _Waiter:
    """Stands in a condition's list of locks to release."""

    def __init__(self, strand: Strand | None) -> None:
        self.strand, self.notified = strand, False

    def release(self) -> None:
        self.notified = True
        if self.strand is not None:
            self.strand.scheduler.wake(self.strand)


def wait_for_condition(original: Callable[..., bool], condition: Any, timeout: float | None = None) -> bool:
    """Events, queues, semaphores, barriers and concurrent futures all wait here."""
    strand = local.strand
    if (strand.held if strand else not lending.wanted()) or not condition._is_owned():
        return original(condition, timeout)
    waiter = _Waiter(strand)
    condition._waiters.append(waiter)
    saved = condition._release_save()
    try:
        if strand is None:
            timeout = lending.lend(lambda: waiter.notified, timeout)
        else:
            strand.scheduler.wait_until(strand, lambda: waiter.notified, Wait.THREADS, None, timeout)
    finally:
        condition._acquire_restore(saved)
        if not waiter.notified:
            condition._waiters.remove(waiter)
    return waiter.notified or ((strand is None or strand.released) and original(condition, timeout))


def _debug(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with at_prompt(interruptible=False):
        return original(*args, **kwargs)
