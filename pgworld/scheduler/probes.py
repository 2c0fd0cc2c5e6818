"""Asks the operating system, and the bytecode, what a thread is doing."""

import dis
import functools
import os
import platform
import sys
import threading
import time
from pathlib import Path
from types import CodeType, FrameType

from pgworld.scheduler.strand import Strand

_TASKS = Path("/proc/self/task")
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUTEX_PRIVATE = 128
_FORKED_WITHOUT_EXEC = 0x40


def cpu_time(strand: Strand) -> float:
    """A clock that stands still while the strand is blocked."""
    if sys.platform == "linux":
        # Built from the thread's id: pthread_getcpuclockid may crash on a thread that has just ended.
        try:
            return time.clock_gettime((~strand.native_id << 3) | 6)
        except OSError:
            return time.monotonic()
    return round(time.process_time() - time.thread_time(), 3)


def _read(task: int | str, name: str) -> str:
    try:
        return (_TASKS / str(task) / name).read_text(errors="replace")
    except OSError:
        return ""


def _status(task: int | str) -> list[str]:
    """The fields of `stat` that follow the name, or none where the system does not tell."""
    return _read(task, "stat").rpartition(") ")[2].split()


def _is_runnable(task: int | str) -> bool:
    return _status(task)[:1] in (["R"], ["D"])


@functools.cache
def started_afresh(pid: int) -> bool:
    """Whether this process is known not to be a fork of another. A sandbox may report no flags."""
    flags = int(fields[6]) if (fields := _status(pid)) else 0
    return bool(flags) and not flags & _FORKED_WITHOUT_EXEC


def only_paused(strand: Strand) -> bool:
    """Whether a strand that uses no CPU is merely waiting for a core, or for a native worker that is."""
    if sys.platform != "linux":
        return False
    if _is_runnable(strand.native_id):
        return True
    if _read(strand.native_id, "syscall").partition(" ")[0] not in (_FUTEX, ""):
        return False
    python_threads = {str(thread.native_id) for thread in threading.enumerate()}
    return any(_is_runnable(task) for task in os.listdir(_TASKS) if task not in python_threads)


def sleeps_on_the_outside(strand: Strand) -> bool:
    """Whether the strand is asleep on a timer, file or socket, rather than on another thread."""
    call = _read(strand.native_id, "syscall").partition(" ")[0]
    return call.isdigit() and call != _FUTEX and not _is_runnable(strand.native_id)


def waits_for_a_thread(strand: Strand) -> bool:
    """Whether only another thread of this process can wake the strand: no timer, file or child will."""
    call = _read(strand.native_id, "syscall").split()
    return (
        len(call) > 4 and call[0] == _FUTEX and bool(int(call[2], 16) & _FUTEX_PRIVATE) and call[4] == "0x0"
    )


@functools.lru_cache(maxsize=256)
def _while_loops(code: CodeType) -> list[range]:
    instructions = {instruction.offset: instruction for instruction in dis.get_instructions(code)}
    return [
        range(jump.argval, jump.offset + 1)
        for jump in instructions.values()
        if "JUMP_BACKWARD" in jump.opname
        and jump.opname != "JUMP_BACKWARD_NO_INTERRUPT"
        and instructions[jump.argval].opname not in ("FOR_ITER", "EXTENDED_ARG")
    ]


def in_while_loop(frame: FrameType) -> bool:
    return any(frame.f_lasti in loop for loop in _while_loops(frame.f_code))
