"""Ranks are watched from another thread, which must not be hurt by what they do meanwhile."""

import gc
import threading
import weakref

import pytest

from pgworld.scheduler.stacks import innermost_frame, innermost_frames

DEPTH = 40


def names_seen(collection):
    """The thread leaves one deep stack for another in the middle of the given garbage collection."""
    arrived, go_on = threading.Semaphore(0), threading.Semaphore(0)

    def first(depth):
        return first(depth - 1) if depth else (arrived.release(), go_on.acquire())

    def second(depth, *, of=1, another=2, size=3):
        return second(depth - 1) if depth else (arrived.release(), go_on.acquire())

    thread = threading.Thread(target=lambda: (first(DEPTH), second(DEPTH)))
    thread.start()
    arrived.acquire()
    countdown, thresholds, names = iter(range(collection, -1, -1)), gc.get_threshold(), []

    def move_on(phase, info):
        if threading.current_thread() is not thread and next(countdown, None) == 0:
            go_on.release()
            arrived.acquire()

    gc.callbacks.append(move_on)
    gc.set_threshold(1)
    try:
        frame = innermost_frame(thread.ident)
        while frame is not None:
            names.append(frame.f_code.co_name)
            frame = frame.f_back
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(move_on)
        go_on.release(2)
        thread.join()
    return [name for name in names if name in ("first", "second")]


def test_a_stack_is_whole_even_if_its_thread_moves_on_during_a_collection():
    for collection in range(DEPTH):
        assert names_seen(collection) in (["first"] * (DEPTH + 1), ["second"] * (DEPTH + 1))


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_collector_is_left_as_it_was(switch):
    switch()
    try:
        innermost_frames()
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


def test_looking_at_a_stack_keeps_none_of_its_variables_alive():
    arrived, go_on, seen = threading.Event(), threading.Event(), []

    def hold():
        variable = threading.Event()
        seen.append(weakref.ref(variable))
        arrived.set()
        go_on.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    arrived.wait()
    gc.disable()
    try:
        found = thread.ident in innermost_frames()
        go_on.set()
        thread.join()
        assert found and seen[0]() is None
    finally:
        gc.enable()
