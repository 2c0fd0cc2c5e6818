"""Every collective, and the forms to try it in. Each function returns outputs with their right values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from pgworld.conformance.scenes import Form, Scene
from pgworld.patching import find

Results = list[tuple[Tensor, Tensor]]
# torch 2.13 renamed these two.
_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _joined(values: list[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_1d(value) for value in values])


def all_reduce(s: Scene) -> Results:
    tensor = s.own(s.value(s.rank))
    s.finish(dist.all_reduce(tensor, s.op, **s.options))
    return [(tensor, s.reduced())]


def all_reduce_coalesced(s: Scene) -> Results:
    tensors = [s.own(s.value(s.rank, part)) for part in range(2)]
    with find("torch.distributed:_coalescing_manager")(s.group):
        for tensor in tensors:
            dist.all_reduce(tensor, s.op, s.group)
    return [(tensor, s.reduced(part)) for part, tensor in enumerate(tensors)]


def all_reduce_sparse(s: Scene) -> Results:
    rows = torch.eye(s.size + 1).cumsum(0)
    tensor = rows[s.rank].to(s.device).to_sparse()
    s.finish(dist.all_reduce(tensor, **s.options))
    return [(tensor.to_dense(), rows[: s.size].sum(0))]


def reduce(s: Scene) -> Results:
    tensor = (s.own if s.rank == s.root else s.input)(s.value(s.rank))
    s.finish(dist.reduce(tensor, group_dst=s.root, op=s.op, **s.options))
    return [(tensor, s.reduced())] if s.rank == s.root else []


def broadcast(s: Scene) -> Results:
    value = s.value(s.root)
    tensor = s.input(value) if s.rank == s.root else s.blank(value)
    s.finish(dist.broadcast(tensor, group_src=s.root, **s.options))
    return [(tensor, value)]


def all_gather(s: Scene) -> Results:
    values = [s.value(rank, length=rank) for rank in s.ranks]
    outputs = list(map(s.blank, values))
    s.finish(dist.all_gather(outputs, s.input(values[s.rank]), **s.options))
    return list(zip(outputs, values))


def all_gather_into_tensor(s: Scene) -> Results:
    whole = _joined([s.value(rank) for rank in s.ranks])
    output = s.blank(whole)
    s.finish(_gather_single(output, s.input(s.value(s.rank)), **s.options))
    return [(output, whole)]


def all_gather_in_place(s: Scene) -> Results:
    """As FSDP2 calls it."""
    whole = _joined([s.value(rank) for rank in s.ranks])
    output = s.blank(whole)
    own = output.tensor_split(s.size)[s.rank].copy_(s.value(s.rank))
    s.finish(_gather_single(output, own, **s.options))
    return [(output, whole)]


def reduce_scatter(s: Scene) -> Results:
    value = s.reduced(s.rank, s.rank)
    output, inputs = s.blank(value), [s.input(s.value(s.rank, rank, rank)) for rank in s.ranks]
    s.finish(dist.reduce_scatter(output, inputs, s.op, **s.options))
    return [(output, value)]


def reduce_scatter_tensor(s: Scene) -> Results:
    value = s.reduced(s.rank)
    output, whole = s.blank(value), s.input(_joined([s.value(s.rank, rank) for rank in s.ranks]))
    s.finish(_scatter_single(output, whole, s.op, **s.options))
    return [(output, value)]


def gather(s: Scene) -> Results:
    values = [s.value(rank, length=rank) for rank in s.ranks]
    outputs = list(map(s.blank, values)) if s.rank == s.root else None
    s.finish(dist.gather(s.input(values[s.rank]), outputs, group_dst=s.root, **s.options))
    return list(zip(outputs or [], values))


def scatter(s: Scene) -> Results:
    values = [s.value(s.root, rank, rank) for rank in s.ranks]
    output, inputs = s.blank(values[s.rank]), list(map(s.input, values)) if s.rank == s.root else None
    s.finish(dist.scatter(output, inputs, group_src=s.root, **s.options))
    return [(output, values[s.rank])]


def _exchanged(s: Scene) -> tuple[list[Tensor], list[Tensor]]:
    sent = [s.value(s.rank, rank, s.rank + 2 * rank) for rank in s.ranks]
    return sent, [s.value(rank, s.rank, rank + 2 * s.rank) for rank in s.ranks]


def all_to_all(s: Scene) -> Results:
    sent, values = _exchanged(s)
    outputs = list(map(s.blank, values))
    s.finish(dist.all_to_all(outputs, list(map(s.input, sent)), **s.options))
    return list(zip(outputs, values))


def all_to_all_single(s: Scene) -> Results:
    sent, values = _exchanged(s)
    output = s.blank(_joined(values))
    splits = [list(map(len, side)) if s.form.uneven else None for side in (values, sent)]
    s.finish(dist.all_to_all_single(output, s.input(_joined(sent)), *splits, **s.options))
    return [(output, _joined(values))]


def barrier(s: Scene) -> Results:
    s.finish(dist.barrier(**s.options))
    return []


def send_recv(s: Scene) -> Results:
    """Round a ring."""
    after, before = (s.rank + 1) % s.size, (s.rank - 1) % s.size
    output = s.blank(value := s.value(before, s.rank, before))
    sending = dist.isend(s.input(s.value(s.rank, after, s.rank)), group=s.group, group_dst=after, tag=3)
    dist.irecv(output, group=s.group, group_src=before, tag=3).wait()
    sending.wait()
    return [(output, value)]


def recv_from_any(s: Scene) -> Results:
    if s.rank != s.root:
        dist.send(s.input(s.value(s.rank)), group=s.group, group_dst=s.root)
        # Without an answer, the next form's message could be taken for this one's.
        dist.recv(s.blank(s.value(0)), group=s.group, group_src=s.root)
        return []
    outputs = [s.blank(s.value(0)) for _ in s.ranks[1:]]
    senders = [dist.get_group_rank(s.group, dist.recv(output, group=s.group)) for output in outputs]
    for sender in set(s.ranks) - {s.root}:
        dist.send(s.input(s.value(0)), group=s.group, group_dst=sender)
    if sorted([*senders, s.root]) != list(s.ranks):
        raise AssertionError(f"messages came from ranks {senders}")
    return [(output, s.value(sender)) for output, sender in zip(outputs, senders)]


_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint16,
    torch.uint32,
    torch.uint64,
)
_SETTINGS = (Form(), Form(asynchronous=True), Form(subgroup=True), Form(first_is_root=True))
_MOVES = (
    *_SETTINGS,
    *(Form(dtype) for dtype in (*_FLOATS, *_INTEGERS, torch.bool, torch.complex64, torch.float8_e4m3fn)),
    *(Form(shape=shape) for shape in ((), (0,), (1,), (2, 3), (70_001,))),
    Form(strided=True),
    Form(torch.int16, shape=(2, 3), strided=True, asynchronous=True),
    Form(torch.int16, shape=(1,), strided=True),
    Form(inference=True),
)
_REDUCTIONS = (
    *(Form(dtype, op) for op in ("PRODUCT", "MIN", "MAX") for dtype in (*_FLOATS, *_INTEGERS, torch.bool)),
    *(Form(dtype, op) for op in ("BAND", "BOR", "BXOR") for dtype in (torch.int16, torch.int64, torch.bool)),
    *(Form(dtype, "AVG") for dtype in (*_FLOATS, torch.int32, torch.int16)),
    *(Form(dtype, "PREMUL_SUM") for dtype in (torch.float16, torch.float32)),
)
_UNEVEN = (Form(uneven=True), Form(torch.int16, uneven=True, strided=True, first_is_root=True))


@dataclass(frozen=True)
class Collective:
    perform: Callable[[Scene], Results]
    forms: tuple[Form, ...]
    reduces: bool = False
    counted: bool = True
    """Whether it raises the group's sequence number."""


COLLECTIVES = {
    collective.perform.__name__: collective
    for collective in (
        Collective(all_reduce, _MOVES + _REDUCTIONS, reduces=True),
        Collective(all_reduce_coalesced, (Form(), Form(torch.int64, "MAX", subgroup=True)), reduces=True),
        Collective(all_reduce_sparse, _SETTINGS),
        Collective(reduce, _MOVES + _REDUCTIONS, reduces=True),
        Collective(broadcast, _MOVES),
        Collective(all_gather, _MOVES + _UNEVEN),
        Collective(all_gather_into_tensor, _MOVES),
        Collective(all_gather_in_place, _MOVES),
        Collective(reduce_scatter, _MOVES + _REDUCTIONS + _UNEVEN, reduces=True),
        Collective(reduce_scatter_tensor, _MOVES + _REDUCTIONS, reduces=True),
        Collective(gather, _MOVES + _UNEVEN),
        Collective(scatter, _MOVES + _UNEVEN),
        Collective(all_to_all, _MOVES + _UNEVEN),
        Collective(all_to_all_single, _MOVES + _UNEVEN),
        Collective(barrier, _SETTINGS),
        Collective(send_recv, _MOVES + _UNEVEN, counted=False),
        Collective(recv_from_any, _SETTINGS, counted=False),
    )
}
