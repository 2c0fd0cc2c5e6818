"""A strand is a thread that belongs to a rank and runs only while it has the turn."""

import _thread
import contextlib
import enum
import os
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from pgworld.scheduler.stacks import innermost_frame
from pgworld.source import Site

if TYPE_CHECKING:
    from pgworld.scheduler.turns import Scheduler


class Unwind(BaseException):
    """Ends a rank's part in a run that has failed elsewhere."""


class Owner:
    """The rank that strands belong to. The layers above extend it."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.strands: list[Strand] = []
        self.clock_origin = 0.0
        """While the rank has the turn, `perf_counter()` less this is how long it has had it in this run."""

    def on_each_thread(self, errand: Callable[[], object]) -> None:
        """Run `errand` on each of the rank's threads before it goes on."""
        for strand in self.strands:
            if strand is local.strand:
                errand()
            elif errand not in strand.errands:
                strand.errands.append(errand)

    def enter_thread(self) -> None:
        """Called on each of the rank's threads, with the turn, before anything else runs there."""

    def leave_thread(self) -> None:
        """Called last on each of the rank's threads."""


class State(enum.Enum):
    IDLE = "a rank's main strand between runs"
    READY = "waits only for the turn"
    RUNNING = "has the turn"
    PARKED = "waits where the scheduler can see"
    AWAY = "blocked in native code, with a trap set for when it wakes"
    DONE = "has ended"


class Wait(enum.Enum):
    PEERS = "for other ranks to communicate"
    COURTESY = "for other ranks, but only while any of them can run"
    THREADS = "for another thread"
    TIME = "for time to pass"


class Strand:
    def __init__(self, scheduler: "Scheduler", owner: Owner, thread: threading.Thread, main: bool) -> None:
        self.scheduler = scheduler
        self.owner = owner
        self.thread = thread
        self.main = main
        self.state = State.IDLE
        self.gate = _thread.allocate_lock()
        self.gate.acquire()

        self.wait = Wait.PEERS
        self.subject: Any = None
        """What the strand waits for, for reports."""
        self.polled: Any = None
        self.deadline: float | None = None
        self.expired = False
        self.woke_peers = False
        self.joiners: list[Strand] = []

        self.held = 1
        """While above zero, the turn is not taken away and no exception is thrown in from outside."""
        self.interruptible_holds = 0
        """How many of those holds do allow an exception."""
        self.errands: list[Callable[[], object]] = []
        """To do on this thread when it next gets the turn."""
        self.doomed = False
        """Raise `Unwind` at the next chance."""
        self.unwound = 0
        """How often that has happened in this run."""
        self.released = False
        self.suspected = False
        self.at_prompt = False
        self.started_at: Site | None = None
        self.thread_state = 0

        self.native_id = 0
        self.after_long_turn: Callable[[], object] | None = None
        self.quick_turns = 0
        self.turn_began = 0.0
        self.pinned_to: int | None = None
        self.polling_since = 0.0
        self.last_poll = (0, 0.0, 0.0)

    @property
    def interruptible(self) -> bool:
        return self.held == self.interruptible_holds

    def unwind(self) -> NoReturn:
        self.doomed = False
        self.unwound += 1
        raise Unwind

    def frame(self) -> FrameType | None:
        return innermost_frame(self.thread.ident or 0)


class _Local(threading.local):
    strand: Strand | None = None


local = _Local()
# A forked child, such as a DataLoader worker, has nobody to take turns with.
os.register_at_fork(after_in_child=lambda: setattr(local, "strand", None))


def current() -> Strand | None:
    return local.strand


@contextlib.contextmanager
def holding_turn(interruptible: bool = False) -> Iterator[None]:
    """Keep the turn while sleeping or blocking, and treat threads started meanwhile as nobody's."""
    strand = local.strand
    if strand is None:
        yield
        return
    strand.held += 1
    strand.interruptible_holds += interruptible
    try:
        yield
    finally:
        strand.interruptible_holds -= interruptible
        strand.held -= 1


@contextlib.contextmanager
def at_prompt(interruptible: bool = True) -> Iterator[None]:
    """The other ranks, and the run's timeout, hold still while a person thinks."""
    strand = local.strand
    if strand is None:
        yield
        return
    before, strand.at_prompt = strand.at_prompt, True
    try:
        with holding_turn(interruptible):
            yield
    finally:
        strand.at_prompt = before
