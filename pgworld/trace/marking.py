"""`tracing`: the trace of one block of code."""

import contextlib
import dataclasses
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch.distributed as dist

from pgworld.collectives.recording import recording
from pgworld.errors import UsageError
from pgworld.isolation.rank import current_state
from pgworld.trace.records import Record
from pgworld.trace.trace import Trace


def tracing(world: Any = None) -> contextlib.AbstractContextManager[Trace]:
    """`with tracing(world) as trace:` around runs, or `with tracing() as trace:` inside a rank.

    The trace is filled when the block ends, by an error too. Inside a rank it holds that rank's calls.
    """
    if current_state() is not None or (world is None and dist.is_initialized()):
        return _in_rank()
    if not isinstance(getattr(world, "trace", None), Trace):
        raise UsageError("outside a rank, say which world to trace: with pgworld.tracing(world) as trace")
    return _around_runs(world)


@contextlib.contextmanager
def _around_runs(world: Any) -> Iterator[Trace]:
    before = world.trace
    runs, calls, block = before.runs, before.dropped + len(before), Trace([], before.world_size)
    del before
    try:
        yield block
    finally:
        after = world.trace
        vars(block).update(vars(after.where(run=range(runs + 1, after.runs + 1))))
        block.dropped = after.dropped + len(after) - calls - len(block)


@contextlib.contextmanager
def _in_rank() -> Iterator[Trace]:
    block, state, started = Trace([], dist.get_world_size()), current_state(), perf_counter()
    origin = state.clock_origin if state else None
    records: list[Record] = []
    try:
        with recording() as records:
            try:
                yield block
            finally:
                ended = perf_counter() - state.clock_origin if state else None
    finally:
        if records:
            first = records[0]
            # The block's clock starts at zero, so that what the rank did before it is not drawn.
            start = started - (first.issued_at - first.busy_before if origin is None else origin)
            block.records, block.runs = [_from(start, record) for record in records], first.run
            block.worked = {} if ended is None else {(first.run, first.rank): ended - start}


def _from(start: float, record: Record) -> Record:
    waited = None if record.busy_before_wait is None else record.busy_before_wait - start
    return dataclasses.replace(record, busy_before=record.busy_before - start, busy_before_wait=waited)
