"""Catches collectives at the c10d operators, and turns each into a `Call`.

That is beneath torch's dispatch modes, so CommDebugMode, FakeTensorMode and the profiler see what they would
see in a process. Groups that are not pgworld's go on to torch's own kernel.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgworld.collectives import fake_tensors, layers, work
from pgworld.collectives.call import Call, each_tensor
from pgworld.collectives.groups import Member, members
from pgworld.collectives.layers import Kernel
from pgworld.errors import UnsupportedError, UsageError
from pgworld.isolation.compiling import never_compile
from pgworld.patching import Patches, find

_REDUCE_OPS = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_BLOCKING = [inspect.unwrap(function).__code__ for function in (dist.send, dist.recv)]
Build = Callable[..., Call]


def _reduction(
    op: str, member: Member, device: str, inputs: Any, outputs: Any, boxed: Any, root: Any = None
) -> Call:
    name = _REDUCE_OPS[boxed._get_method("op")()]  # `boxed.op` first fails to find an attribute.
    call = Call(op, member, device, inputs, outputs, root, name)
    if name != "SUM" or "sparse" in device:
        _check_reduction(call, name)
        if name == "PREMUL_SUM":
            call.factor = _premul_factor(boxed)
    return call


def _check_reduction(call: Call, name: str) -> None:
    for tensor in each_tensor(call.inputs):
        dtype = tensor.dtype
        inexact = dtype.is_floating_point or dtype.is_complex
        if tensor.is_sparse and name not in ("SUM", "AVG"):
            raise UsageError(f"sparse tensors can be reduced only with SUM or AVG, not {name}")
        if (inexact and name.startswith("B")) or (dtype.is_complex and name in ("MIN", "MAX")):
            raise UsageError(f"ReduceOp.{name} has no meaning for {dtype}")
        if dtype is torch.bool and name in ("AVG", "PREMUL_SUM"):
            raise UsageError(f"ReduceOp.{name} has no meaning for {dtype}")


def _premul_factor(boxed: Any) -> Any:
    if hasattr(dist.ReduceOp, "unbox"):
        return dist.ReduceOp.unbox(boxed).__getstate__()[1]
    # Before torch 2.16 a kernel cannot open a ReduceOp, but whoever made the call still holds it.
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        for value in frame.f_locals.values():
            op = (
                value.reduceOp
                if type(value).__module__ == "torch._C._distributed_c10d" and hasattr(value, "reduceOp")
                else value
            )
            if type(op) is dist.ReduceOp and op.op == dist.ReduceOp.PREMUL_SUM:
                return op.__getstate__()[1]
    raise UnsupportedError("on this torch release, keep a PREMUL_SUM ReduceOp in a variable while you use it")


def _one_for_each(member: Member, tensors: list[Tensor], what: str) -> list[Tensor]:
    if len(tensors) != len(member.group.ranks):
        raise UsageError(
            f"{what} needs {len(member.group.ranks)} tensors, one for each rank, not {len(tensors)}"
        )
    return tensors


def _in_group(member: Member, rank: int) -> int:
    if not 0 <= rank < len(member.group.ranks):
        raise UsageError(
            f"{member.group.title} has {len(member.group.ranks)} ranks, so it has no rank {rank}"
        )
    return rank


def _roots_list(member: Member, root: int, lists: list[list[Tensor]], what: str) -> list[Any]:
    if member.rank != _in_group(member, root):
        return [None]
    return [_one_for_each(member, lists[0] if lists else [], what)]


def _split(member: Member, tensor: Tensor, sizes: list[int], what: str) -> list[Any]:
    """Even pieces stay one tensor: with many ranks, their views would be most of the work."""
    count, rows = len(member.group.ranks), len(tensor)
    if not sizes and rows % count:
        raise UsageError(
            f"all_to_all_single cannot split its {what} of {rows} rows evenly among {count} ranks"
        )
    if sizes and (len(sizes) != count or sum(sizes) != rows):
        raise UsageError(
            f"{what}_split_sizes {sizes} must be {count} sizes that add up to the {what}'s {rows} rows"
        )
    if len(set(sizes)) <= 1:
        return [tensor]
    with work.unseen():
        return [list(tensor.split_with_sizes(sizes))]


def _message(op: str, member: Member, device: str, tensors: list[Tensor], peer: int | None, tag: int) -> Call:
    call = Call(op, member, device, tensors, tensors)
    call.peer, call.tag = None if peer is None else _in_group(member, peer), tag
    return call


def _all_gather(m: Member, device: str, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> Call:
    return Call("all_gather", m, device, inputs, [_one_for_each(m, row, "all_gather") for row in outputs])


def _all_gather_coalesced(
    m: Member, device: str, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any
) -> Call:
    by_rank = _one_for_each(m, outputs, "all_gather_coalesced")
    return Call("all_gather", m, device, inputs, [list(column) for column in zip(*by_rank, strict=True)])


def _reduce_scatter(m: Member, device: str, outputs: Any, inputs: Any, _: Any, op: Any, *rest: Any) -> Call:
    lists = [_one_for_each(m, row, "reduce_scatter") for row in inputs]
    return _reduction("reduce_scatter", m, device, lists, outputs, op)


def _all_to_all(m: Member, device: str, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> Call:
    sent, received = ([_one_for_each(m, row, "all_to_all")] for row in (inputs, outputs))
    return Call("all_to_all", m, device, sent, received)


def _monitored_barrier(m: Member, device: str, *arguments: Any) -> Call:
    call = Call("monitored_barrier", m, "", [], [])
    call.timeout = arguments[3] / 1000
    return call


# Each takes the member, the device, and then the operator's own arguments, among which `g` is the group.
_BUILDERS: dict[str, Build] = {
    "allreduce_": lambda m, d, t, g, op, *_: _reduction("all_reduce", m, d, t, t, op),
    "allreduce_coalesced_": lambda m, d, t, g, op, *_: _reduction("all_reduce", m, d, t, t, op),
    "reduce_": lambda m, d, t, g, op, root, *_: _reduction("reduce", m, d, t, t, op, _in_group(m, root)),
    "broadcast_": lambda m, d, t, g, root, *_: Call("broadcast", m, d, t, t, _in_group(m, root)),
    "allgather_": _all_gather,
    "allgather_coalesced_": _all_gather_coalesced,
    "_allgather_base_": lambda m, d, out, t, *_: Call("all_gather_into_tensor", m, d, [t], [out]),
    "allgather_into_tensor_coalesced_": lambda m, d, out, t, *_: Call("all_gather_into_tensor", m, d, t, out),
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": lambda m, d, out, t, g, op, *_: _reduction(
        "reduce_scatter_tensor", m, d, [t], [out], op
    ),
    "reduce_scatter_tensor_coalesced_": lambda m, d, out, t, g, op, *_: _reduction(
        "reduce_scatter_tensor", m, d, t, out, op
    ),
    "gather_": lambda m, d, out, t, g, root, *_: Call(
        "gather", m, d, t, _roots_list(m, root, out, "gather"), root
    ),
    "gather_into_tensor_": lambda m, d, out, t, g, root, *_: Call(
        "gather_into_tensor", m, d, [t], [out if m.rank == _in_group(m, root) else None], root
    ),
    "scatter_": lambda m, d, out, t, g, root, *_: Call(
        "scatter", m, d, _roots_list(m, root, t, "scatter"), out, root
    ),
    "alltoall_": _all_to_all,
    "alltoall_base_": lambda m, d, out, t, g, out_sizes, sizes, *_: Call(
        "all_to_all_single", m, d, _split(m, t, sizes, "input"), _split(m, out, out_sizes, "output")
    ),
    "barrier": lambda m, *_: Call("barrier", m, "", [], []),
    "monitored_barrier_": _monitored_barrier,
    "send": lambda m, d, t, g, peer, tag: _message("send", m, d, t, peer, tag),
    "recv_": lambda m, d, t, g, peer, tag: _message("recv", m, d, t, peer, tag),
    "recv_any_source_": lambda m, d, t, g, tag: _message("recv", m, d, t, None, tag),
}
_SINCE_2_16 = {"gather_into_tensor_"}


def _is_awaited_at_once() -> bool:
    """`dist.send` and `dist.recv` call `isend` and `irecv` and then wait, so those calls need no handle."""
    frame = sys._getframe(2).f_back
    return frame is not None and frame.f_code in _BLOCKING


@functools.lru_cache(maxsize=2 * len(_BUILDERS))
def _kernel(operator: Any, build: Build, foreign: Kernel) -> Kernel:
    """`foreign` is called for a group that is not pgworld's."""
    names = [argument.name for argument in operator._schema.arguments]
    group_at = names.index("process_group")
    # Trailing arguments that equal their defaults are left out, and `async_op` defaults to true.
    async_at = names.index("async_op") if "async_op" in names else len(names)
    returns = len(operator._schema.returns)
    unbox, device_of = dist.ProcessGroup.unbox, layers.device_finder(operator)

    def kernel(keys: Any, *arguments: Any) -> Any:
        group = unbox(arguments[group_at])
        member, device = members.get(group), device_of(keys.raw_repr())
        if member is None or device is None:
            if member is None and group in members:
                raise UsageError("this process group has been destroyed")
            return foreign(keys, *arguments)
        call = build(member, device, *arguments)
        asynchronous = returns and (len(arguments) <= async_at or arguments[async_at])
        if asynchronous and (call.peer is None or not _is_awaited_at_once()):
            boxed = work.start(call, arguments[0])
        else:
            member.endpoint.exchange.perform(call)
            boxed = work.FINISHED
        return (arguments[0], boxed) if returns == 2 else boxed if returns else None

    never_compile(kernel)
    return kernel


@functools.cache
def _kernel_for_fake_tensors(operator: Any, device: str) -> Kernel | None:
    build = _BUILDERS.get(operator.overloadpacket.__name__)
    if build is None or device.upper() not in layers.DEVICES:
        return None

    def shapes_only(member: Member, device: str, *arguments: Any) -> Call:
        call = build(member, device, *fake_tensors.outlines(arguments))
        call.inputs = call.outputs = []
        return call

    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.upper()))
    return functools.partial(_kernel(operator, shapes_only, lambda *_: NotImplemented), keys)


@functools.cache
def _operators() -> dict[str, Any]:
    names = [name for name in _BUILDERS if name not in _SINCE_2_16 or hasattr(torch.ops.c10d, name)]
    return {name: find(f"torch:ops.c10d.{name}.default") for name in names}


def override(patches: Patches, make_kernel: Callable[[Any, Build, Kernel], Kernel]) -> None:
    """Put a kernel over each operator. `make_kernel` is given it, its builder and the kernel beneath."""
    layer = {name: functools.partial(make_kernel, op, _BUILDERS[name]) for name, op in _operators().items()}
    layers.add(patches, layer)


def install(patches: Patches) -> None:
    override(patches, _kernel)
    fake_tensors.install(patches, _kernel_for_fake_tensors)
