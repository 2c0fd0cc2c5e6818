"""A thread beside the rank, which notices that the run must stop and then unwinds it.

Ranks agree through their store, with no supervisor, so this works the same under torchrun.
"""

import contextlib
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
from pgworld.hosts.worker import kernels, standing
from pgworld.hosts.worker.ledger import Entry, Ledger
from pgworld.hosts.worker.standing import Standing, Verdict
from pgworld.scheduler import Unwind
from pgworld.source import Origin, format_stack, origin_of

STOP_SIGNAL = signal.SIGURG
"""Ends the run. A process that is not in one ignores it."""
_TICK = 0.05
_GRACE = 0.75
"""How long ranks may go on after one has raised, so that their own errors and variables are seen."""
_UNWIND_AGAIN = 0.5
_TICKS_IF_SURE, _TICKS_IF_INFERRED = 1, 8
_FIRST_NOTICE = 30.0
_NATIVE_WAITS = ("_engine_run_backward", "wait_all", "call")
_IDLE_IN = ("threading.py", os.path.join("futures", "thread.py"))


class Watch:
    def __init__(self, rank: int, size: int, store: Any, ledger: Ledger, cut: Callable[[], None]) -> None:
        self._rank, self._size, self._store, self._ledger, self._cut = rank, size, store, ledger, cut
        self._bystanders = set(sys._current_frames()) - {threading.get_ident()}
        self.armed = False
        """The program is running, and so may be unwound."""
        self.unwound = False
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
        self._taking_part, self.unwound, self.stack = taking_part, False, ""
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
                self._publish(Standing(self._ledger.run, True, self._ledger.turns))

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
        self.unwound = True
        raise Unwind

    def start_over(self) -> None:
        self._publish(Standing())

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.armed and self.unwound:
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
        main = threading.main_thread().ident or 0
        waits = [entry for entry in self._ledger.waiting.copy().values() if entry]
        calls = [standing.notices.read(entry.line).call(entry.sequence_number) for entry in waits]
        self.stack = format_stack(sys._current_frames().get(main)) + "".join(
            f"  in {reports.describe(call)}, {reports.position(call)}\n" for call in calls
        )
        self.unwound = True
        while not over.is_set():
            signal.pthread_kill(main, STOP_SIGNAL)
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
        ledger, last, published, suspect = self._ledger, None, None, None
        ticks, spent, notice_at = 0, 0.0, _FIRST_NOTICE
        while True:
            own, sure = self._own_standing()
            # Where the wait is only inferred, none of the process's threads but this one may be working.
            spent, before = time.process_time() - time.thread_time(), spent
            still = own == last and (sure or spent - before < _TICK / 20)
            ticks, last = ticks + 1 if still else 0, own
            blocked = bool(own.waits) and ticks >= (_TICKS_IF_SURE if sure else _TICKS_IF_INFERRED)
            shown = own if blocked else Standing(ledger.run, False, own.turns)
            if shown != published:
                self._publish(published := shown)
            if not blocked:
                suspect, notice_at = None, _FIRST_NOTICE
            if not blocked or ticks % (2 + self._size // 8):
                yield False
                continue
            standings = self._standings()
            if standing.is_deadlock(standings) and standings == suspect:
                self.stop(Verdict("deadlock", standings))
            suspect = standings
            if ticks * _TICK > notice_at:
                self._notice(standings, notice_at)
                notice_at *= 2
            stuck = filter(None, standing.stuck_in(own, standings))
            yield any(
                standings[rank].finished for entry in stuck for rank in standing.absent(entry, standings)
            )

    def _own_standing(self) -> tuple[Standing, bool]:
        """And whether its waits are known rather than inferred."""
        ledger, sure = self._ledger, True
        own, waiting = Standing(ledger.run, False, ledger.turns.copy()), ledger.waiting.copy()
        daemons = {thread.ident for thread in threading.enumerate() if thread.daemon}
        for thread, frame in sys._current_frames().items():
            if entry := waiting.get(thread):
                own.waits.append([entry])
            elif thread in self._bystanders or thread == threading.get_ident():
                continue
            elif thread not in waiting and _may_wait_natively(frame) and (entries := ledger.entries.copy()):
                own.waits.append(list(entries.values()))
                sure = False
            elif not _is_idle(frame, thread in daemons):
                own.can_go_on = True
        return own, sure

    def _notice(self, standings: dict[int, Standing], seconds: float) -> None:
        if self._rank == min(rank for rank, its in standings.items() if its.waits or rank == self._rank):
            rows = reports.table(deadlocks.activity(standing.as_exchange(standings)))
            print(f"pgworld: still waiting after {seconds:.0f} s, because:", *rows, sep="\n", file=sys.stderr)


def _may_wait_natively(frame: FrameType) -> bool:
    """DDP, futures and functional collectives wait in C++, where only the last Python frame gives them away."""
    code = frame.f_code
    if origin_of(code.co_filename) != Origin.FRAMEWORK:
        return code is kernels.wait_for_future.__code__
    folder, file = os.path.split(code.co_filename)
    in_distributed = file in ("_ops.py", "distributed.py") or folder.endswith(("distributed", "tensor"))
    return in_distributed or code.co_name in _NATIVE_WAITS


def _is_idle(frame: FrameType, daemon: bool) -> bool:
    """Whether the thread only waits for another of the process's threads."""
    if not frame.f_code.co_filename.endswith(_IDLE_IN):
        return False
    caller = frame
    while caller.f_back and caller.f_code.co_filename.endswith((*_IDLE_IN, "queue.py")):
        caller = caller.f_back
    # A library's housekeeping, such as tqdm's monitor, wakes now and then but never communicates.
    housekeeping = daemon and origin_of(caller.f_code.co_filename) == Origin.INSTALLED
    return housekeeping or frame.f_locals.get("timeout") in (None, -1)
