"""The patches to Python and torch that are in place while any world of threads is open."""

import os
import warnings
from collections.abc import Callable

import torch

from pgworld.collectives import creation, methods, operators, strict, work
from pgworld.isolation import world_state
from pgworld.isolation.compiling import never_compile
from pgworld.patching import Patches
from pgworld.scheduler import Scheduler, threads, waits

TESTED_TORCH = ((2, 11), (2, 16))


class Hooks:
    """Used only by a thread that has the floor."""

    def __init__(self) -> None:
        self.patches = Patches()
        self.before_shutdown: list[Callable[[], None]] = []
        self._users = 0
        self._strict = False
        self._first_time = True

    def acquire(self, strict_checks: bool) -> Patches:
        try:
            self._users += 1
            if self._first_time:
                self._first_time = False
                _prepare_torch()
            if self._users == 1:
                for part in (waits, world_state, operators, work, creation, methods):
                    part.install(self.patches)
                self.patches.wrap("threading:_shutdown", self._shut_down)
            if strict_checks and not self._strict:
                self._strict = True
                strict.install(self.patches)
        except BaseException:
            self.release()
            raise
        return self.patches

    def _shut_down(self, original: Callable[[], None]) -> None:
        """Python joins threads before it calls exit functions, and ranks' threads cannot end unaided."""
        for close in self.before_shutdown[::-1]:
            close()
        original()

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._strict = False
            self.patches.undo()


def _prepare_torch() -> None:
    oldest, newest = TESTED_TORCH
    if not oldest <= tuple(map(int, torch.__version__.split(".")[:2])) <= newest:
        tested = " to ".join(".".join(map(str, version)) for version in TESTED_TORCH)
        warnings.warn(f"pgworld is tested with torch {tested}, and this is {torch.__version__}", stacklevel=6)
    never_compile(Scheduler.wait_until, Scheduler.take_turns, Scheduler.poll, Scheduler._come_back)
    never_compile(waits.sleep, waits.wait_for_condition, threads.start_thread, threads.join_thread)
    if torch.version.cuda and torch.__version__ < "2.12":
        # That build crashes if the first thread ever to enter this mode has exited.
        with torch._subclasses.FakeTensorMode():
            pass


hooks = Hooks()
os.register_at_fork(after_in_child=hooks.before_shutdown.clear)
