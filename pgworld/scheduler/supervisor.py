"""What the caller's thread does during a run: it watches for what strands cannot notice themselves."""

import time
from collections.abc import Callable
from types import CodeType
from typing import Protocol

from pgworld.scheduler import probes, stalls, traps
from pgworld.scheduler.floor import floor
from pgworld.scheduler.strand import State, Strand, Unwind
from pgworld.scheduler.turns import Scheduler
from pgworld.source import Origin, origin_of

NOTICE_SECONDS = 15.0
_TICK_SECONDS = 0.02
_QUICK_TICK_SECONDS = 0.001
_POLLING_LOOKS = 3
_SPIN_SECONDS = 0.25
_LONGEST_TURN_SECONDS = 10.0
_UNWIND_SECONDS = 0.3
_MOST_INTERRUPTS = 100
_MOST_THROWS = 8


class Reporter(Protocol):
    def deadlock(self) -> BaseException: ...
    def timeout(self) -> BaseException: ...
    def notice(self, seconds: float) -> None:
        """Say why nothing has happened for so long."""


class Supervisor:
    """Sees one run through. The calling thread has the floor."""

    def __init__(self, scheduler: Scheduler, reporter: Reporter, timeout: float | None = None) -> None:
        self._scheduler, self._reporter = scheduler, reporter
        now = time.monotonic()
        self._deadline = None if timeout is None else now + timeout
        self._quick_until = 0.0
        self._looked_at = self._quiet_since = self._turn_since = self._spin_since = now
        self._failed_at: float | None = None
        self._thrown_at = 0.0
        self._progress = scheduler.progress
        self._turn, self._cpu = -1, -1.0
        self._lasting_frames: set[tuple[int, CodeType]] | None = None
        self._idle_looks = 0
        self._noticed = False
        self._interrupts = floor.interrupts

    def run(self, finished: Callable[[], bool]) -> None:
        """Let strands run until `finished()` and nobody has the turn, then restore the process's state."""
        scheduler = self._scheduler
        try:
            scheduler.resume()
            while True:
                try:
                    if self._step(finished):
                        break
                except BaseException as error:  # From another signal's handler, such as a test's alarm.
                    self._interrupts.append(error)
                    if len(self._interrupts) > _MOST_INTERRUPTS:
                        raise
        finally:
            scheduler.paused = True
            scheduler.restore_process()
        if self._interrupts:
            scheduler.failure = self._interrupts[0]
            self._interrupts.clear()

    def _step(self, finished: Callable[[], bool]) -> bool:
        scheduler = self._scheduler
        quick = self._looked_at < self._quick_until
        signalled = scheduler.attention.acquire(timeout=_QUICK_TICK_SECONDS if quick else _TICK_SECONDS)
        with scheduler.mutex:
            holder, done = scheduler.holder, finished()
            if floor.wanted or (done and (holder is None or not signalled)):
                scheduler.paused = True
            if holder is None and done:
                return True

        now = time.monotonic()
        if holder is not None and holder.at_prompt and self._deadline is not None:
            self._deadline += now - self._looked_at
        self._looked_at = now
        if scheduler.progress != self._progress:
            self._progress, self._quiet_since, self._noticed = scheduler.progress, now, False

        if holder is None and scheduler.paused:
            scheduler.restore_process()
            floor.share()
            scheduler.resume()
        if scheduler.failure is None:
            # Ranks that stop at the same collective have taken the same steps, so their models stay in step.
            if self._interrupts:
                scheduler.fail(self._interrupts[0], at_once=False)
            elif self._deadline is not None and now > self._deadline:
                scheduler.fail(self._reporter.timeout(), at_once=False)
        if holder is not None and not signalled:
            self._watch(holder, now)
        if scheduler.failure is not None:
            self._unwind(now)
        elif holder is None or any(map(stalls.polls_in_vain, list(scheduler.busy))):
            self._judge_stall(now)
        return False

    def _watch(self, holder: Strand, now: float) -> None:
        """Take the turn from a strand that is blocked, or spins."""
        scheduler = self._scheduler
        scheduler.cores.release(holder)  # So that the system can move us off a core that others want.
        cpu, cpu_before = probes.cpu_time(holder), self._cpu
        self._cpu = cpu
        if scheduler.turns != self._turn:
            self._turn, self._turn_since, self._spin_since = scheduler.turns, now, now
            self._lasting_frames, self._idle_looks = None, 0
        elif holder.held:
            if cpu == cpu_before and not holder.at_prompt:
                self._give_notice(now - max(self._turn_since, self._quiet_since))
        elif self._is_blocked(holder, cpu, cpu - cpu_before):
            scheduler.send_away(holder)
            self._quick_until = now + 0.1
        else:
            self._watch_for_spinning(holder, now)

    def _is_blocked(self, holder: Strand, cpu: float, spent: float) -> bool:
        if not spent:
            return not probes.only_paused(holder) and probes.cpu_time(holder) == cpu
        # Native code that polls, as FileStore does, uses a little CPU between its sleeps.
        self._idle_looks = self._idle_looks + 1 if spent < _TICK_SECONDS / 10 else 0
        return self._idle_looks > _POLLING_LOOKS and probes.sleeps_on_the_outside(holder)

    def _watch_for_spinning(self, holder: Strand, now: float) -> None:
        """A `for` loop ends by itself. A `while` loop may be waiting for another rank."""
        # Only ids are kept: a frame would keep its tensors alive after it returns.
        seen = traps.frame_ids(holder)
        self._lasting_frames = seen if self._lasting_frames is None else self._lasting_frames & seen
        if now - self._spin_since < _SPIN_SECONDS:
            return
        lasting = [
            frame for frame in traps.frames_of(holder) if (id(frame), frame.f_code) in self._lasting_frames
        ]
        self._lasting_frames, self._spin_since = None, now
        overdue = now - self._turn_since > _LONGEST_TURN_SECONDS or self._scheduler.paused
        for depth, frame in enumerate(lasting):
            origin = origin_of(frame.f_code.co_filename)
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return  # How long an import takes must not change the order in which ranks run.
            spinning = depth == 0 and origin <= Origin.INSTALLED and probes.in_while_loop(frame)
            if spinning or (overdue and origin == Origin.USER):
                traps.arm(holder, lambda: None if holder.held else self._scheduler.poll(holder), frame)
                return

    def _judge_stall(self, now: float) -> None:
        scheduler = self._scheduler
        turns = scheduler.turns
        patience = stalls.patience(scheduler)
        with scheduler.mutex:
            holder = scheduler.holder
            settled = scheduler.turns == turns if holder is None else stalls.polls_in_vain(holder)
            if not settled or scheduler.progress != self._progress or not scheduler.busy:
                return
            stuck = now - self._quiet_since >= patience
            timed = [s for s in scheduler.strands if stalls.waits_for_peers(s) and s.deadline is not None]
            first = min(timed, key=lambda strand: strand.deadline or 0.0, default=None)
            if first is not None and (stuck or now >= (first.deadline or 0.0)):
                scheduler.expire(first)
            elif stuck:
                scheduler.fail(self._reporter.deadlock())
            else:
                self._give_notice(now - self._quiet_since)

    def _give_notice(self, seconds: float) -> None:
        if seconds > NOTICE_SECONDS and not self._noticed:
            self._noticed = True
            self._reporter.notice(seconds)

    def _unwind(self, now: float) -> None:
        """Hurry the ranks of a failed run, and in the end leave behind those that cannot be reached."""
        scheduler = self._scheduler
        if self._failed_at is None:
            self._failed_at = self._thrown_at = now
        with scheduler.mutex:
            holder = scheduler.holder
            # Again and again, because a destructor or a bare `except` may swallow the exception.
            if holder is None or now - self._thrown_at > _UNWIND_SECONDS:
                self._thrown_at = now
                scheduler.fail(scheduler.failure or Unwind())
            if holder is not None and holder.doomed and holder.interruptible:
                traps.throw(holder, Unwind)
                if not holder.interruptible:
                    traps.throw(holder, None)
                else:
                    holder.doomed = False
                    holder.unwound += 1
            waited = now - self._failed_at
            for strand in list(scheduler.busy):
                stubborn = strand.unwound > _MOST_THROWS
                if stubborn or (strand.state is State.AWAY and waited > _UNWIND_SECONDS):
                    strand.main, strand.doomed = False, True
                    scheduler.busy.discard(strand)
