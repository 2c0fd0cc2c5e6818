"""Worlds swap state that the whole process shares, so only one of them may run at any moment."""

import collections
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from pgworld.patching import find
from pgworld.scheduler import lending


class Floor:
    """A lock that is granted in the order of asking.

    While the main thread has it, Ctrl-C is put off: an exception at an arbitrary point could leave a rank's
    state in place of the process's. It is raised on leaving, unless it was taken from `interrupts` before.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[int] = collections.deque()
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._interrupts: list[BaseException] = []

    @property
    def wanted(self) -> bool:
        return len(self._queue) > 1

    @property
    def interrupts(self) -> list[BaseException]:
        return self._interrupts if threading.current_thread() is threading.main_thread() else []

    def __enter__(self) -> None:
        self._acquire()
        if threading.current_thread() is threading.main_thread() and callable(
            handler := _get_handler(signal.SIGINT)
        ):
            self._handler = handler
            _set_handler(signal.SIGINT, self._put_off)

    def __exit__(self, *error: object) -> None:
        self._release()
        if self._handler is not None and threading.current_thread() is threading.main_thread():
            handler, self._handler = self._handler, None
            _set_handler(signal.SIGINT, handler)
            interrupts, self._interrupts = self._interrupts, []
            if interrupts:
                raise interrupts[0]

    def share(self) -> None:
        """Let those who wait go first."""
        self._release()
        self._acquire()

    def _put_off(self, number: int, frame: FrameType | None) -> None:
        try:
            (self._handler or signal.default_int_handler)(number, frame)
        except BaseException as error:
            self._interrupts.append(error.with_traceback(None))

    def _acquire(self) -> None:
        me = threading.get_ident()
        lending.local.paused = True
        with self._changed:
            self._queue.append(me)
            try:
                self._changed.wait_for(lambda: self._queue[0] == me)
            except BaseException:
                self._release()
                raise

    def _release(self) -> None:
        lending.local.paused = False
        with self._changed:
            if (me := threading.get_ident()) in self._queue:
                self._queue.remove(me)
            self._changed.notify_all()


# The public pair spend ten times as long on trying to turn the handler into an enum.
_get_handler, _set_handler = find("_signal:getsignal"), find("_signal:signal")
floor = Floor()


def _after_fork() -> None:
    if floor._handler is not None:
        _set_handler(signal.SIGINT, floor._handler)
    floor.reset()


os.register_at_fork(after_in_child=_after_fork)
