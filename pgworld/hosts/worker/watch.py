"""A thread beside the rank, which notices that the run must stop and then unwinds it.

Ranks agree through their store, with no supervisor, so this works the same under torchrun.
"""

import contextlib
import dataclasses
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch.distributed as dist

from pgworld.collectives import deadlocks, reports
from pgworld.hosts.worker import standing
from pgworld.hosts.worker.ledger import Entry, Ledger
from pgworld.hosts.worker.lookout import Lookout
from pgworld.hosts.worker.standing import Standing, Verdict
from pgworld.scheduler import Unwind
from pgworld.scheduler.supervisor import NOTICE_SECONDS

STOP_SIGNAL = signal.SIGURG
"""Ends the run. A process that is not in one ignores it."""
_TICK = 0.05
_GRACE = 0.75
"""How long ranks may go on after one has raised, so that their own errors and variables are seen."""
_UNWIND_AGAIN = 0.5
_TICKS_IF_SURE, _TICKS_IF_INFERRED = 1, 8
_TICKS_BETWEEN_SITES = 100


class Watch:
    def __init__(self, rank: int, size: int, store: Any, ledger: Ledger, cut: Callable[[], None]) -> None:
        self._rank, self._size, self._store, self._ledger, self._cut = rank, size, store, ledger, cut
        self._lookout = Lookout(ledger)
        self.armed = False
        """The program is running, and so may be unwound."""
        self.stack = ""
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._signals, False)
        os.set_blocking(self._wakeup, False)
        self._taking_part: Sequence[int] = ()

    def close(self) -> None:
        os.close(self._signals)
        os.close(self._wakeup)

    @contextlib.contextmanager
    def watching(self, taking_part: Sequence[int], timeout: float | None) -> Iterator[None]:
        self._taking_part, self._ledger.stopping, self.stack = taking_part, False, ""
        self._read_signals()
        over = threading.Event()
        thread = threading.Thread(target=self._watch, args=(over, timeout), name="pgworld watch", daemon=True)
        # A thread that is inside the backend runs no signal handler, but this descriptor is written at once.
        handler = signal.signal(STOP_SIGNAL, self._on_signal)
        wakeup = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        thread.start()
        try:
            yield
        finally:
            over.set()
            os.write(self._wakeup, b"\0")
            thread.join()
            signal.set_wakeup_fd(wakeup)
            signal.signal(STOP_SIGNAL, handler)
            with contextlib.suppress(dist.DistError):
                self._publish(Standing(self._ledger.run, True, self._ledger.turns.copy()))

    def arm(self) -> None:
        self.armed = True
        if self._ledger.stopping:
            raise Unwind

    def stop(self, verdict: Verdict) -> None:
        """The first verdict stands."""
        with contextlib.suppress(dist.DistError):
            self._store.compare_set(f"stop/{self._ledger.run}", "", pickle.dumps(verdict))

    def verdict(self) -> Verdict | None:
        key = f"stop/{self._ledger.run}"
        try:
            return pickle.loads(self._store.get(key)) if self._store.check([key]) else None
        except dist.DistError:  # The store has gone, with the process that kept it.
            return Verdict("interrupt")

    def dispute(self, entries: list[Entry]) -> NoReturn:
        self.stop(Verdict("mismatch", entries))
        self._ledger.stopping = True
        raise Unwind

    def start_over(self) -> None:
        self._publish(Standing())

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.armed and self._ledger.stopping and threading.get_ident() not in self._ledger.connecting:
            raise Unwind

    def _read_signals(self) -> bytes:
        try:
            return os.read(self._signals, 4096)
        except BlockingIOError:
            return b""

    def _pause(self) -> bool:
        """Returns whether a signal asked the run to stop."""
        poll = select.poll()
        poll.register(self._signals, select.POLLIN)
        numbers = self._read_signals() if poll.poll(_TICK * 1000) else b""
        interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return STOP_SIGNAL in numbers or (interrupts and signal.SIGINT in numbers)

    def _watch(self, over: threading.Event, timeout: float | None) -> None:
        began, looks = time.monotonic(), self._looks()
        deadline = None
        while True:
            signalled, now = self._pause(), time.monotonic()
            if over.is_set():
                return
            if signalled or (timeout is not None and now - began > timeout):
                self.stop(Verdict("interrupt" if signalled else "timeout"))
            try:
                hopeless = next(looks)
            except dist.DistError:
                break
            if verdict := self.verdict():
                deadline = deadline or now + _GRACE
                if verdict.kind != "failure" or hopeless or signalled or now > deadline:
                    break
        self._unwind(over)

    def _unwind(self, over: threading.Event) -> None:
        self.stack, self._ledger.stopping = self._lookout.stack(), True
        while not over.is_set():
            signal.pthread_kill(self._lookout.main, STOP_SIGNAL)
            self._cut()
            over.wait(_UNWIND_AGAIN)

    # Finding deadlocks.

    def _publish(self, own: Standing) -> None:
        self._store.set(f"standing/{self._rank}", pickle.dumps(own))

    def _standings(self) -> dict[int, Standing]:
        found = map(pickle.loads, self._store.multi_get([f"standing/{rank}" for rank in range(self._size)]))
        run = self._ledger.run
        return {
            rank: Standing(run, False, its.turns) if rank in self._taking_part and its.run != run else its
            for rank, its in enumerate(found)
        }

    def _looks(self) -> Iterator[bool]:
        """One look for each tick. Yields whether this rank waits for one that has finished."""
        last, published, suspect, site = None, None, None, None
        ticks, spent, notice_at = 0, 0.0, NOTICE_SECONDS
        while True:
            own, sure = self._lookout.standing()
            spent, before = self._lookout.seconds_worked(), spent
            still = own == last and (sure or spent - before < _TICK / 20)
            ticks, last = ticks + 1 if still else 0, own
            blocked = bool(own.waits) and ticks >= (_TICKS_IF_SURE if sure else _TICKS_IF_INFERRED)
            if ticks % _TICKS_BETWEEN_SITES == 0:
                site = self._lookout.site() if ticks else None
            shown = dataclasses.replace(own, waits=own.waits if blocked else [], site=site)
            if shown != published:
                self._publish(published := shown)
            if not blocked:
                suspect, notice_at = None, NOTICE_SECONDS
            if not blocked or ticks % (2 + self._size // 8):
                yield False
                continue
            standings = self._standings()
            if standing.is_deadlock(standings) and standings == suspect:
                self.stop(Verdict("deadlock", standings))
            suspect = standings
            stuck = list(filter(None, standing.stuck_in(own, standings)))
            if ticks * _TICK > notice_at and (stuck or sure):
                self._notice(standings, notice_at)
                notice_at *= 2
            yield any(
                standings[rank].finished for entry in stuck for rank in standing.absent(entry, standings)
            )

    def _notice(self, standings: dict[int, Standing], seconds: float) -> None:
        if self._rank == min(rank for rank, its in standings.items() if its.waits or rank == self._rank):
            rows = reports.table(deadlocks.activity(standing.as_exchange(standings)))
            print(f"pgworld: still waiting after {seconds:.0f} s, because:", *rows, sep="\n", file=sys.stderr)
