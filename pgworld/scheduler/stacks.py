"""Reads the stacks of other threads while they run.

Python makes a frame's object when it is first asked for. On 3.11 that can start a garbage collection, and a
finalizer can let the other thread return from the frame meanwhile, which corrupts memory. So the objects are
all made in one call into C, with the collector off.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress
from operator import attrgetter, call
from types import FrameType
from typing import Any


def _in_one_go(*steps: Callable[[], object]) -> None:
    """No step may run Python code. Even the collector's switch is read here, since ranks swap it."""
    was_on: list[bool] = []
    note = partial(was_on.extend, map(call, [gc.isenabled]))
    all_steps: Iterable[Callable[[], object]] = chain(
        (note, gc.disable), steps, compress([gc.enable], was_on)
    )
    list(map(call, all_steps))


def innermost_frames(threads: Iterable[int] | None = None) -> dict[int, FrameType]:
    """Of each other thread. It is safe to follow `f_back` from those of `threads`, by default all."""
    innermost: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    chosen = chain.from_iterable([innermost if threads is None else list(threads)])
    _in_one_go(
        partial(list, map(innermost.update, map(call, [sys._current_frames]))),
        partial(frames.extend, filter(None, map(innermost.get, chosen))),
        partial(frames.extend, filter(None, map(attrgetter("f_back"), frames))),
    )
    # This thread's own frames hold all of these. That cycle would keep the others' tensors alive.
    del innermost[threading.get_ident()]
    frames.clear()
    return innermost


def innermost_frame(thread: int) -> FrameType | None:
    return innermost_frames([thread]).get(thread)


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables: list[dict[str, Any]] = []
    _in_one_go(partial(variables.extend, map(attrgetter("f_locals"), [frame])))
    return variables[0]
