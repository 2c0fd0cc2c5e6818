"""Decides whether a world in which nobody runs can ever run again."""

import math
import threading
import time

from pgworld.scheduler import probes
from pgworld.scheduler.strand import State, Strand, Wait
from pgworld.scheduler.turns import Scheduler

DAEMON_GRACE_SECONDS = 3.0
POLLING_GRACE_SECONDS = 5.0
_NATIVE_GRACE_SECONDS = 0.5

# Threads of these packages serve the whole process, never run a rank's code, and never wake one that waits.
_SERVICES = ("IPython", "ipykernel", "tqdm", "pydevd", "_pydev", "debugpy", "jupyter_client", "zmq")
# These carry data to and from other processes, and must run while their rank is blocked.
_COURIERS = ("multiprocessing", "concurrent.futures.process", "torch.utils.data", "torch._inductor")


def _home(thread: threading.Thread) -> str:
    return getattr(getattr(thread, "_target", None) or type(thread), "__module__", None) or ""


def is_plumbing(thread: threading.Thread) -> bool:
    runs_tasks = type(thread).__module__ == "multiprocessing.dummy"  # A worker of a ThreadPool.
    return not runs_tasks and _home(thread).startswith(_SERVICES + _COURIERS)


def waits_for_peers(strand: Strand) -> bool:
    return strand.state is State.PARKED and strand.wait is Wait.PEERS


def polls_in_vain(strand: Strand) -> bool:
    progress, when, _ = strand.last_poll
    recent = progress == strand.scheduler.progress and time.monotonic() - when < 2
    return recent and when - strand.polling_since > POLLING_GRACE_SECONDS


def _waits_for_a_thread(strand: Strand) -> bool:
    if strand.state is State.AWAY:
        return probes.waits_for_a_thread(strand)
    return strand.state is State.PARKED and strand.wait is Wait.THREADS and strand.deadline is None


def is_restless(strand: Strand) -> bool:
    """Whether the strand will go on by itself."""
    at_rest = strand.state in (State.IDLE, State.DONE) or waits_for_peers(strand) or polls_in_vain(strand)
    return not at_rest and not _waits_for_a_thread(strand)


def _outsiders_exist(strands: list[Strand]) -> bool:
    known = {threading.current_thread(), *(strand.thread for strand in strands)}
    return any(
        thread not in known and not _home(thread).startswith((*_SERVICES, "pgworld"))
        for thread in threading.enumerate()
    )


def patience(scheduler: Scheduler) -> float:
    """How long the world may go without communicating, as things stand, before it counts as deadlocked."""
    strands = list(scheduler.strands)
    restless = [strand for strand in strands if is_restless(strand)]
    if any(strand.main or not strand.thread.daemon for strand in restless):
        return math.inf
    locked = [strand for strand in strands if strand.main and _waits_for_a_thread(strand)]
    if not locked:
        # A daemon that sleeps is most likely a heartbeat, but it may be about to communicate.
        return DAEMON_GRACE_SECONDS if restless else 0.0
    if restless:
        return math.inf
    if _outsiders_exist(strands):
        stuck_ranks = {strand.owner for strand in strands if waits_for_peers(strand)}
        explained = all(strand.owner in stuck_ranks for strand in locked)
        return _NATIVE_GRACE_SECONDS if explained else math.inf
    return _NATIVE_GRACE_SECONDS if any(strand.state is State.AWAY for strand in locked) else 0.0
