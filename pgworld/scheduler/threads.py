"""The life of a strand's thread: a rank's main thread, and those that it starts."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable
from typing import Any

from pgworld.scheduler import lending, stalls, traps
from pgworld.scheduler.strand import Owner, State, Strand, Unwind, Wait, holding_turn, local
from pgworld.scheduler.turns import Scheduler
from pgworld.source import Origin, find_site, origin_of


class MainThread:
    """Runs one job in each run, with the turn."""

    def __init__(self, scheduler: Scheduler, owner: Owner) -> None:
        thread = threading.Thread(
            target=self._serve, args=(contextvars.copy_context(),), name=f"rank {owner.rank}", daemon=True
        )
        self.strand = Strand(scheduler, owner, thread, main=True)
        self._job: Callable[[], None] | None = None
        # Waiting for each thread to come up would double the time that a world takes to start.
        vars(vars(thread)["_started"])["wait"] = bool
        thread.start()
        scheduler.add(self.strand)

    def submit(self, job: Callable[[], None] | None) -> None:
        """`None` ends the thread. A job runs with `strand.held` at one, and lowers it around users' code."""
        self._job = job
        self.strand.scheduler.start(self.strand)

    def _serve(self, context: contextvars.Context) -> None:
        strand, scheduler = self.strand, self.strand.scheduler
        scheduler.arrive(strand)
        scheduler.await_start(strand)
        strand.owner.enter_thread()
        while self._job is not None:
            with contextlib.suppress(Unwind):  # Whatever happens, the turn must be passed on.
                context.run(self._job)
            self._job = None
            if not strand.main:  # A run gave up on this thread, and the rank has another by now.
                break
            scheduler.finish(strand, State.IDLE)
            scheduler.await_start(strand)
        strand.owner.leave_thread()
        scheduler.finish(strand, State.DONE)


def init_thread(original: Callable[..., None], thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
    """Threads inherit `daemon`. A rank's main thread is one only so that an open world cannot block exit."""
    strand = local.strand
    if strand is not None and strand.main and kwargs.get("daemon") is None:
        kwargs["daemon"] = False
    original(thread, *args, **kwargs)


def start_thread(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    parent = local.strand
    if parent is None:
        return original(thread)
    parent.scheduler.cores.release(parent)
    if parent.held or stalls.is_plumbing(thread) or thread.ident is not None:
        with holding_turn():
            return original(thread)

    scheduler, body = parent.scheduler, thread.run
    strand = Strand(scheduler, parent.owner, thread, main=False)
    site = find_site(sys._getframe())
    strand.started_at = site if site.code else parent.started_at

    def run() -> None:
        scheduler.arrive(strand)
        scheduler.await_start(strand)
        try:
            strand.owner.enter_thread()
            with contextlib.suppress(Unwind):
                try:
                    strand.held = 0
                    if not strand.doomed:
                        body()
                except Exception:
                    threading.excepthook(threading.ExceptHookArgs([*sys.exc_info(), thread]))
                finally:
                    strand.held = 1
                    traps.take_delivery()
        finally:
            strand.owner.leave_thread()
            scheduler.finish(strand, State.DONE)
            del thread.run

    vars(thread).update(run=run, _pgworld_strand=strand)
    with holding_turn():
        original(thread)
        scheduler.add(strand)
        scheduler.start(strand)
    return None


def start_bare_thread(original: Callable[..., int], function: Any, args: Any, kwargs: Any = None) -> int:
    if local.strand is None:
        return original(function, args, kwargs or {})
    thread = threading.Thread(target=function, args=args, kwargs=kwargs, daemon=True)
    thread.start()
    return thread.ident or 0


def join_thread(
    original: Callable[..., None], thread: threading.Thread, timeout: float | None = None
) -> None:
    joiner, strand = local.strand, vars(thread).get("_pgworld_strand")
    if joiner is None and strand is not None and lending.wanted():
        timeout = lending.lend(lambda: strand.state is State.DONE, timeout)
    if joiner is None or joiner.held or strand is None or strand is joiner or strand.released:
        return original(thread, timeout)
    strand.joiners.append(joiner)
    subject = f"joins the thread {thread.name!r}"
    if joiner.scheduler.wait_until(
        joiner, lambda: strand.state is State.DONE, Wait.THREADS, subject, timeout
    ):
        with holding_turn():
            original(thread)
    elif joiner.released:
        original(thread, timeout)
    return None


def runs_users_code(strand: Strand) -> bool:
    return any(origin_of(frame.f_code.co_filename) == Origin.USER for frame in traps.frames_of(strand))
