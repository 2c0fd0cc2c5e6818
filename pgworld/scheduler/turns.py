"""Who runs next, and the one way to wait."""

import _thread
import collections
import random
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from pgworld.scheduler import traps
from pgworld.scheduler.cores import Cores
from pgworld.scheduler.strand import Owner, State, Strand, Wait, local

# Looking a member up in its enum costs as much as a call.
_RUNNING, _READY, _PARKED = State.RUNNING, State.READY, State.PARKED
_PEERS, _COURTESY = Wait.PEERS, Wait.COURTESY
_IDLE_POLL_CPU_SECONDS = 0.001
_LONG_TURN_SECONDS = 0.002


class Scheduler:
    """Lets one strand run at a time.

    `install` is called whenever the turn passes between owners, with `None` for the ordinary process.
    Without a `seed`, strands run in the order in which they became ready.
    """

    def __init__(self, install: Callable[[Any], None], seed: int | None = None) -> None:
        self._seed = seed
        self.random: random.Random | None = None
        self.cores = Cores()
        # Reentrant, because a destructor that runs inside it may notify a condition.
        self.mutex = threading.RLock()
        self.strands: dict[Strand, None] = {}
        self.busy: set[Strand] = set()
        """The main strands that have not finished the current run."""
        self.holder: Strand | None = None
        self.paused = True
        self.turns = 0
        self.progress = 0
        """Rises whenever ranks communicate."""
        self.failure: BaseException | None = None
        self.attention = _thread.allocate_lock()
        """Released when nobody holds the turn."""
        self._install = install
        self._installed: Owner | None = None
        self._ready: collections.deque[Strand] = collections.deque()
        self._courteous: collections.deque[Strand] = collections.deque()
        self._sleepers: dict[Strand, float] = {}

    # What the strand with the turn does.

    def wait_until(
        self,
        strand: Strand,
        done: Callable[[], object],
        wait: Wait,
        subject: Any = None,
        timeout: float | None = None,
    ) -> bool:
        """Give up the turn until `done()`. Whoever makes it true must `wake` the strand.

        Returns False if the time ran out, or if a `Wait.COURTESY` ended early.
        """
        strand.wait, strand.subject, strand.expired = wait, subject, False
        strand.deadline = None if timeout is None else time.monotonic() + timeout
        # Ranks slow each other down here, so the supervisor judges when a wait for peers has run out.
        by_clock = timeout is not None and wait is not _PEERS
        strand.held += 1
        try:
            while True:
                with self.mutex:
                    if done():
                        return True
                    if strand.expired or strand.released:
                        return False
                    if self.failure is not None and wait in (_PEERS, _COURTESY):
                        strand.unwind()
                    strand.state = _PARKED
                    if wait is _COURTESY:
                        self._courteous.append(strand)
                    elif by_clock:
                        self._sleepers[strand] = strand.deadline or 0.0
                    self._dispatch(strand)
                if by_clock:
                    self._sleep(strand)
                self._take_turn(strand)
                if done():
                    return True
        finally:
            strand.held -= 1
            strand.subject = None

    def take_turns(self, strand: Strand, others: Iterable[Strand] = ()) -> None:
        """Go to the back of the queue. `others` are woken first, and may name the strand's own place."""
        strand.held += 1
        try:
            with self.mutex:
                strand.state = _PARKED
                for other in (*others, strand):
                    if other.state is _PARKED:
                        other.state = _READY
                        self._ready.append(other)
                self._dispatch(strand)
            self._take_turn(strand)
        finally:
            strand.held -= 1

    def poll(self, strand: Strand, subject: Any = None) -> None:
        """The strand has looked for something in vain. Let everyone else run."""
        now, spent = time.monotonic(), time.thread_time()
        progress, _, spent_before = strand.last_poll
        if subject is None or progress != self.progress or spent - spent_before > _IDLE_POLL_CPU_SECONDS:
            strand.polling_since = now
        strand.last_poll = (self.progress, now, spent)
        strand.polled = subject
        while self._courteous:
            self.expire(self._courteous.popleft())
        self.take_turns(strand)

    def finish(self, strand: Strand, state: State) -> None:
        """Give up the turn for good (`DONE`), or until the next run (`IDLE`)."""
        traps.disarm(strand)
        with self.mutex:
            if strand.released:
                return
            strand.state, strand.doomed, strand.polled = state, False, None
            self.busy.discard(strand)
            self.progress += strand.main
            if state is State.DONE:
                del self.strands[strand]
                strand.owner.strands.remove(strand)
                self.wake(*strand.joiners)
            self._dispatch(strand)

    # What any thread may do.

    def add(self, strand: Strand) -> None:
        """Enrol a strand whose thread has started, and calls `arrive` first."""
        with self.mutex:
            self.strands[strand] = None
            strand.owner.strands.append(strand)

    def arrive(self, strand: Strand) -> None:
        local.strand = strand
        strand.thread_state = traps.thread_state()
        strand.native_id = threading.get_native_id()
        self.cores.enlist(strand)

    def start(self, strand: Strand) -> None:
        """Queue an idle strand, whose thread is in `await_start` or about to be."""
        with self.mutex:
            strand.unwound = strand.quick_turns = 0
            if strand.main:
                self.busy.add(strand)
            self._enqueue(strand)

    def await_start(self, strand: Strand) -> None:
        self._take_turn(strand, interruptible=False)

    def wake(self, *strands: Strand) -> None:
        with self.mutex:
            for strand in strands:
                if strand.state is _PARKED:
                    self._enqueue(strand)

    def expire(self, strand: Strand) -> None:
        """End a strand's wait as if its time had run out."""
        with self.mutex:
            if strand.state is _PARKED:
                strand.expired = True
                self._enqueue(strand)

    def fail(self, error: BaseException, at_once: bool = True) -> None:
        """End the run. Unless `at_once`, ranks that can run go on until they wait."""
        with self.mutex:
            if self.failure is None:
                self.failure = error
            for strand in list(self.strands):
                communicating = strand.state is _PARKED and strand.wait in (_PEERS, _COURTESY)
                blocked = strand.state in (_PARKED, State.AWAY)
                if communicating or (strand in self.busy and (at_once or blocked)):
                    strand.doomed = True
                    self.wake(strand)

    # What the supervisor does.

    def reseed(self) -> None:
        """So that a seed repeats a run, whatever ran before it."""
        self.random = None if self._seed is None else random.Random(self._seed)

    def release(self, strand: Strand) -> None:
        """Let a strand of a closed world go on as an ordinary thread."""
        with self.mutex:
            state, strand.state = strand.state, State.DONE
            strand.released = True
            del self.strands[strand]
            if state in (_PARKED, _READY):
                strand.gate.release()

    def resume(self) -> None:
        with self.mutex:
            self.paused = False
            if self.holder is None:
                self._dispatch()

    def restore_process(self) -> None:
        """Put the process's own state back. The scheduler is paused and nobody has the turn."""
        if self._installed is not None:
            self._install(None)
            self._installed = None

    def send_away(self, strand: Strand) -> None:
        """Take the turn from a strand that is blocked in native code."""
        strand.suspected = True
        traps.arm(strand, lambda: self._come_back(strand))
        with self.mutex:
            if strand.suspected and self.holder is strand and not strand.held:
                strand.state = State.AWAY
                self._dispatch()

    # Inner workings.

    def _come_back(self, strand: Strand) -> None:
        strand.held += 1
        try:
            with self.mutex:
                strand.suspected = False
                if strand.released:
                    strand.gate.release()
                elif strand.state is State.AWAY:
                    self._enqueue(strand)
                else:
                    return
            self._take_turn(strand)
        finally:
            strand.held -= 1

    def _enqueue(self, strand: Strand) -> None:
        strand.state = _READY
        self._ready.append(strand)
        if self.holder is None and not self.paused:
            self._dispatch()

    def _dispatch(self, leaving: Strand | None = None) -> None:
        ready = self._ready
        while not ready and self._courteous:
            waiter = self._courteous.popleft()
            if waiter.state is _PARKED and waiter.wait is _COURTESY:
                waiter.expired, waiter.state = True, _READY
                ready.append(waiter)
        if self.paused or not ready:
            self.holder = None
            if self.attention.locked():
                self.attention.release()
            return
        if self.random is not None:
            ready.rotate(-self.random.randrange(len(ready)))
        self.holder = strand = ready.popleft()
        strand.state = _RUNNING
        self.turns += 1
        if strand is not leaving:
            self.cores.pull(strand)
        strand.gate.release()

    def _sleep(self, strand: Strand) -> None:
        remaining = min(max(self._sleepers[strand] - time.monotonic(), 0), threading.TIMEOUT_MAX)
        if strand.gate.acquire(timeout=remaining):
            strand.gate.release()
        else:
            with self.mutex:
                # In order of deadline, whichever thread the operating system happened to wake first.
                mine = self._sleepers[strand]
                due = [other for other, deadline in self._sleepers.items() if deadline <= mine]
                for other in sorted(due, key=self._sleepers.__getitem__):
                    self.expire(other)
        with self.mutex:
            del self._sleepers[strand]

    def _take_turn(self, strand: Strand, interruptible: bool = True) -> None:
        left_at = time.perf_counter()
        if (
            strand.after_long_turn
            and left_at - strand.turn_began > _LONG_TURN_SECONDS
            and self.holder is not strand
        ):
            strand.after_long_turn()
        strand.gate.acquire()
        self.cores.wake_up(strand, left_at - strand.turn_began)
        if strand.released:
            local.strand = None
        elif strand.owner is not self._installed:
            self._installed = strand.owner
            self._install(strand.owner)
        strand.turn_began = time.perf_counter()
        if strand.main:
            strand.owner.clock_origin += strand.turn_began - left_at
        while strand.errands:
            strand.errands.pop()()
        if strand.doomed and interruptible:
            strand.unwind()
