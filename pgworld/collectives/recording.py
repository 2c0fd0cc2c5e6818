"""Turns calls into the trace's records."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from pgworld.collectives.call import Call, each_tensor
from pgworld.collectives.work import unseen
from pgworld.errors import UnsupportedError
from pgworld.isolation.rank import current_state
from pgworld.trace.records import Record

MOST_KEPT_ELEMENTS = 4096
process_endpoint: Any = None
"""Set in a rank that is a process of its own."""


def to_record(call: Call) -> Record:
    if call.record is not None:
        return call.record
    _, root, reduce_op, _, inputs, outputs = call.signature
    group = call.member.group
    sent = [] if call.op == "recv" else list(each_tensor(inputs))
    received = [] if call.op == "send" else list(each_tensor(outputs))
    dtype, shape, _ = next(iter(sent or received), (None, None, None))
    sizes = [_sizes(sent), _sizes(received)]
    if call.op == "all_to_all_single" and shape is not None:
        shape, count = (sum(piece[0] for _, piece, _ in sent), *shape[1:]), len(group.ranks)
        sizes = [side if len(side) == count else (side[0] // count,) * count for side in sizes]
    record = Record(
        rank=call.rank,
        op=call.op,
        group=group.name,
        members=group.ranks,
        sequence_number=call.sequence_number,
        shape=None if shape is None else tuple(shape),
        dtype=None if dtype is None else str(dtype).removeprefix("torch."),
        input_bytes=sizes[0],
        output_bytes=sizes[1],
        reduce_op=reduce_op,
        root=_global(group.ranks, root),
        peer=_global(group.ranks, call.peer),
        tag=call.tag,
        file=call.site.file,
        line=call.site.line or None,
        run=call.run,
        busy_before=call.busy_before,
        busy_before_wait=call.busy_before_wait,
        issued_at=call.issued_at,
        before=call.before,
        after=call.after,
    )
    if call.settled:
        call.record = record
    return record


def _global(ranks: Sequence[int], place: int | None) -> int | None:
    return None if place is None else ranks[place]


def _sizes(specs: list[Any]) -> tuple[int, ...]:
    return tuple(shape.numel() * dtype.itemsize for dtype, shape, _ in specs)


def copies_of(entries: list[Any]) -> list[Any] | None:
    """For `trace_data`. None if the tensors are too large to keep."""
    tensors = list(each_tensor(entries))
    if sum(tensor.numel() for tensor in tensors) > MOST_KEPT_ELEMENTS:
        return None
    with unseen():
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


@contextlib.contextmanager
def recording() -> Iterator[list[Record]]:
    """Inside a rank: the list holds a record of each call that the rank made in the block, once it ends."""
    state = current_state()
    endpoint = state.endpoint if state else process_endpoint
    if endpoint is None:
        raise UnsupportedError("calls can be recorded only inside a rank")
    calls: list[Call] = []
    records: list[Record] = []
    endpoint.recorders.append(calls)
    try:
        yield records
    finally:
        endpoint.recorders[:] = [other for other in endpoint.recorders if other is not calls]
        records += map(to_record, calls)
