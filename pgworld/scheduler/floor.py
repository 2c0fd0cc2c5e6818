"""Worlds swap state that the whole process shares, so only one of them may run at any moment."""

import collections
import os
import threading

from pgworld.scheduler import lending


class Floor:
    """A lock that is granted in the order of asking."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[int] = collections.deque()

    @property
    def wanted(self) -> bool:
        return len(self._queue) > 1

    def __enter__(self) -> None:
        me = threading.get_ident()
        lending.local.paused = True
        with self._changed:
            self._queue.append(me)
            try:
                self._changed.wait_for(lambda: self._queue[0] == me)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        lending.local.paused = False
        with self._changed:
            if (me := threading.get_ident()) in self._queue:
                self._queue.remove(me)
            self._changed.notify_all()

    def share(self) -> None:
        """Let those who wait go first."""
        self.__exit__()
        self.__enter__()


floor = Floor()
os.register_at_fork(after_in_child=floor.reset)
