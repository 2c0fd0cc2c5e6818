"""Tells from a process's threads where its rank stands."""

import os
import threading
import time
import traceback
from types import FrameType

from pgworld.collectives import reports
from pgworld.hosts.worker import kernels, notices
from pgworld.hosts.worker.ledger import Ledger
from pgworld.hosts.worker.standing import Standing
from pgworld.scheduler.stacks import innermost_frame, innermost_frames, variables_of
from pgworld.source import Origin, Site, find_site, origin_of

_NATIVE_WAITS = ("_engine_run_backward", "wait_all", "call")
_IDLE_IN = ("threading.py", os.path.join("futures", "thread.py"))
_MOST_FRAMES = 12
_LONGEST_POLL = 2.0


class Lookout:
    """Made on the rank's main thread, and used on another."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.main = ledger, threading.get_ident()
        self._bystanders = set(innermost_frames()) - {self.main}

    def standing(self) -> tuple[Standing, bool]:
        """And whether its waits are known rather than inferred."""
        ledger, sure = self._ledger, True
        own, waiting = Standing(ledger.run, False, ledger.turns.copy()), ledger.waiting.copy()
        daemons = {thread.ident for thread in threading.enumerate() if thread.daemon}
        for thread, frame in innermost_frames().items():
            if entry := waiting.get(thread):
                own.waits.append([entry])
            elif thread != self.main and (thread in self._bystanders or _is_pgworlds(frame)):
                continue
            elif thread == self.main and ledger.enqueued:
                own.waits.append(list(ledger.enqueued.copy()))
                sure = False
            elif thread not in waiting and _may_wait_natively(frame) and ledger.entries:
                own.waits.append(list(ledger.entries.copy().values()))
                sure = False
            elif not _is_idle(frame, thread in daemons):
                own.can_go_on = True
        polled = ledger.polled
        if polled and not own.waits and time.monotonic() - polled[1] < _LONGEST_POLL:
            own.waits, own.can_go_on = [[polled[0]]], True  # That makes for a notice, but no deadlock.
        return own, sure

    def seconds_worked(self) -> float:
        """A clock that stands still while the rank waits. Other backends spin, so it must ignore them."""
        backend = self._ledger.options.backend_name
        if backend == "gloo":
            return time.process_time() - time.thread_time()
        return 0.0 if backend == "nccl" else time.clock_gettime(time.pthread_getcpuclockid(self.main))

    def site(self) -> Site:
        return notices.portable(find_site(innermost_frame(self.main)))

    def stack(self) -> str:
        """The program's frames, and the calls that it waits for."""
        frames = traceback.extract_stack(innermost_frame(self.main))
        origins = [origin_of(frame.filename) for frame in frames]
        start = max((i for i, frame in enumerate(frames) if frame.name == "_perform"), default=len(frames))
        shown = [
            frame
            for index, (frame, origin) in enumerate(zip(frames, origins))
            if index > start
            and origin != Origin.PGWORLD
            and (origin == Origin.USER or index >= len(frames) - _MOST_FRAMES)
        ]
        entries = filter(None, self._ledger.waiting.copy().values())
        calls = [notices.read(entry.line).call(entry.sequence_number) for entry in entries]
        waits = [f"  in {reports.describe(call)}, {reports.position(call)}\n" for call in calls]
        return "".join(traceback.format_list(shown[-2 * _MOST_FRAMES :]) + waits)


def threads_at_work() -> bool:
    """Whether a thread that a process would wait for at its end can still get anywhere."""
    others = {thread.ident for thread in threading.enumerate() if not thread.daemon} - {threading.get_ident()}
    return any(not _is_idle(frame, False) for thread, frame in innermost_frames().items() if thread in others)


def _is_pgworlds(frame: FrameType) -> bool:
    origins = {origin_of(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)}
    return origins - {Origin.FRAMEWORK} == {Origin.PGWORLD}


def _may_wait_natively(frame: FrameType) -> bool:
    """DDP, futures and functional collectives wait in C++, where only the last frame gives them away."""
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
    return housekeeping or variables_of(frame).get("timeout") in (None, -1)
