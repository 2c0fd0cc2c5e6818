"""`tracing`: the trace of one block of code."""

import contextlib
import dataclasses
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch.distributed as dist

from pgworld.collectives import recording
from pgworld.errors import UsageError
from pgworld.isolation.rank import current_state
from pgworld.trace.records import Record
from pgworld.trace.trace import Trace


def tracing(world: Any = None) -> contextlib.AbstractContextManager[Trace]:
    """`with tracing(world) as trace:` around runs, or `with tracing() as trace:` inside a rank.

    The trace is filled when the block ends, by an error too. Inside a rank it holds that rank's calls.
    """
    if clock := current_state() or recording.process_endpoint:
        return _in_rank(clock)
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
def _in_rank(clock: Any) -> Iterator[Trace]:
    block, start = Trace([], dist.get_world_size()), perf_counter() - clock.clock_origin
    records: list[Record] = []
    try:
        with recording.recording() as records:
            try:
                yield block
            finally:
                end = perf_counter() - clock.clock_origin
    finally:
        # The block's clock starts at zero, so that what the rank did before it is not drawn.
        block.records = [_from(start, record) for record in records]
        if records:
            block.runs, block.worked = records[0].run, {(records[0].run, records[0].rank): end - start}


def _from(start: float, record: Record) -> Record:
    waited = None if record.busy_before_wait is None else record.busy_before_wait - start
    return dataclasses.replace(record, busy_before=record.busy_before - start, busy_before_wait=waited)
