"""Hands a round to a backend, in the few forms that the backend protocol promises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pgworld.collectives import standing_in
from pgworld.collectives.backend import Communicator, StandIn, deliver
from pgworld.collectives.call import Call, each_tensor
from pgworld.collectives.groups import Round
from pgworld.collectives.work import unseen
from pgworld.errors import UnsupportedError
from pgworld.patching import find

_storage_of = find("torch._C:_storage_id")
_without_overrides = find("torch._C:DisableTorchFunction")
_SIGN_BIT = torch.iinfo(torch.int64).min


def move(communicator: Communicator | StandIn, round: Round) -> None:
    calls = round.calls
    first = calls[0]
    if not communicator.moves_data:
        with unseen(), _without_overrides():
            return standing_in.fill(communicator, calls)
    if not first.inputs:
        return communicator.barrier()
    with unseen(), _without_overrides():
        for part in range(len(first.inputs)):
            inputs = [call.inputs[part] for call in calls]
            outputs = inputs if first.outputs is first.inputs else [call.outputs[part] for call in calls]
            if first.signature.device.startswith("sparse"):
                _all_reduce_sparse(communicator, inputs, first.signature.reduce_op)
            elif round.plain and (communicator.devices is None or _in_place(communicator.devices, calls)):
                _move_dense(communicator, calls, inputs, outputs)
            else:
                _move_through_flat(communicator, calls, inputs, outputs)
    return None


def _each(function: Callable[[Tensor], Tensor], entry: Any) -> Any:
    return list(map(function, entry)) if type(entry) is list else None if entry is None else function(entry)


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 and tensor.is_contiguous() else tensor.contiguous().view(-1)


def _in_place(devices: Sequence[torch.device], calls: list[Call]) -> bool:
    return all(tensor.device == devices[call.member.rank] for call in calls for tensor in call.tensors())


def _move_through_flat(
    communicator: Communicator, calls: list[Call], inputs: list[Any], outputs: list[Any]
) -> None:
    def staged(call: Call, entry: Any) -> Any:
        entry, devices = _each(_flat, entry), communicator.devices
        return entry if devices is None else _each(lambda tensor: tensor.to(devices[call.member.rank]), entry)

    flat_inputs = list(map(staged, calls, inputs))
    flat_outputs = flat_inputs if outputs is inputs else list(map(staged, calls, outputs))
    _move_dense(communicator, calls, flat_inputs, flat_outputs)
    for call, entry, flat_entry in zip(calls, outputs, flat_outputs):
        for tensor, flat in zip(each_tensor([entry]), each_tensor([flat_entry])):
            if (not tensor.is_contiguous() or tensor.device != flat.device) and call.writes:
                tensor.copy_(flat.view(tensor.shape))


def _viewed(view: Callable[[Tensor], Tensor], inputs: list[Any], outputs: list[Any]) -> tuple[Any, Any]:
    viewed = [_each(view, entry) for entry in inputs]
    return viewed, viewed if outputs is inputs else [_each(view, entry) for entry in outputs]


def _as_bytes(tensor: Tensor) -> Tensor:
    # A tensor of one element or none counts as contiguous whatever its stride, but `view` wants a stride of 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _carried(communicator: Communicator, inputs: list[Any]) -> bool:
    return communicator.carries(next(each_tensor(inputs)).dtype)


def _apart(call: Call, input: Any, output: Any) -> Any:
    """The input, or a copy of it if the operation would write over it."""
    if input is None or output is None:
        return input
    if type(input) is not list and type(output) is not list:
        in_its_place = output.data_ptr() + call.member.rank * input.nbytes == input.data_ptr()
        shared = _storage_of(input) == _storage_of(output)
        return (
            input.clone() if shared and not (in_its_place and call.signature.kind == "all_gather") else input
        )
    written = set(map(_storage_of, each_tensor([output])))
    return _each(lambda tensor: tensor.clone() if _storage_of(tensor) in written else tensor, input)


def _blocks(entry: Any, count: int) -> list[Tensor]:
    return entry if type(entry) is list else list(entry.view(-1).tensor_split(count))


def _move_dense(communicator: Communicator, calls: list[Call], inputs: list[Any], outputs: list[Any]) -> None:
    first = calls[0]
    kind, root, reduce_op = first.signature[:3]
    if outputs is not inputs:
        inputs = list(map(_apart, calls, inputs, outputs))
    if reduce_op is not None:
        return _reduce(communicator, calls, inputs, outputs, reduce_op)
    if not _carried(communicator, inputs):
        inputs, outputs = _viewed(_as_bytes, inputs, outputs)
    if kind == "all_gather":
        if any(type(entry) is list for entry in outputs):
            communicator.all_gather([_blocks(entry, len(calls)) for entry in outputs], inputs)
        else:
            communicator.all_gather_single(outputs, inputs)
    elif kind == "broadcast":
        communicator.broadcast(inputs, root)
    elif kind == "gather":
        communicator.gather(_blocks(outputs[root], len(calls)), inputs, root)
    elif kind == "scatter":
        communicator.scatter(outputs, inputs[root], root)
    elif kind == "all_to_all":
        communicator.all_to_all(outputs, inputs)
    else:
        deliver(communicator, outputs[1], calls[1].member.rank, inputs[0], first.member.rank)
    return None


def _reduce(
    communicator: Communicator, calls: list[Call], inputs: list[Any], outputs: list[Any], name: str
) -> None:
    op = "SUM" if name in ("AVG", "PREMUL_SUM") else name
    if name != "PREMUL_SUM" and communicator.reduces(outputs[0].dtype, op):
        _reduce_natively(communicator, calls[0], inputs, outputs, op)
        if name == "AVG":
            _divide([output for call, output in zip(calls, outputs) if call.writes], len(calls))
        return
    native = communicator.reduces(outputs[0].dtype, op)
    in_halves = outputs[0].is_complex() and not native
    if in_halves and op != "SUM":
        raise UnsupportedError(f"this backend cannot reduce {outputs[0].dtype} with ReduceOp.{name}")
    ordered = op in ("MIN", "MAX")

    def staged(call: Call, entry: Any) -> Any:
        entry = _each(torch.clone if native else lambda tensor: _widen(tensor, ordered), entry)
        return (
            entry if call.factor is None else _each(lambda tensor: tensor.copy_(tensor * call.factor), entry)
        )

    wide_inputs = list(map(staged, calls, inputs))
    wide_outputs = wide_inputs if outputs is inputs else list(map(staged, calls, outputs))
    operands = _viewed(_as_real, wide_inputs, wide_outputs) if in_halves else (wide_inputs, wide_outputs)
    _reduce_natively(communicator, calls[0], *operands, op)
    for call, output, wide in zip(calls, outputs, wide_outputs):
        if call.writes:
            if name == "AVG":
                _divide([wide], len(calls))
            if output.dtype is torch.uint64 and not native:
                wide = (wide ^ _SIGN_BIT if ordered else wide).view(torch.uint64)
            output.copy_(wide)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1)


def _widen(tensor: Tensor, ordered: bool) -> Tensor:
    if tensor.dtype is torch.uint64:
        # Flipping the top bit makes signed comparison give the unsigned order.
        return tensor.view(torch.int64) ^ (_SIGN_BIT if ordered else 0)
    wide = (
        torch.complex64
        if tensor.is_complex()
        else torch.float32
        if tensor.is_floating_point()
        else torch.int64
    )
    return tensor.to(torch.promote_types(wide, tensor.dtype) if tensor.itemsize >= 8 else wide, copy=True)


def _reduce_natively(
    communicator: Communicator, call: Call, inputs: list[Any], outputs: list[Any], op: str
) -> None:
    kind, root = call.signature[:2]
    if kind == "all_reduce":
        communicator.all_reduce(inputs, op)
    elif kind == "reduce":
        communicator.reduce(inputs, op, root)
    elif any(type(entry) is list for entry in inputs):
        communicator.reduce_scatter(outputs, [_blocks(entry, len(outputs)) for entry in inputs], op)
    else:
        communicator.reduce_scatter_single(outputs, inputs, op)


def _divide(tensors: list[Tensor], count: int) -> None:
    if tensors[0].is_floating_point() or tensors[0].is_complex():
        torch._foreach_div_(tensors, count)
    else:
        for tensor in tensors:
            tensor.div_(count, rounding_mode="trunc")


def _all_reduce_sparse(communicator: Communicator, tensors: list[Tensor], name: str | None) -> None:
    """As Gloo does it: every rank gathers all the indices and values, and adds them up."""
    parts = [tensor.coalesce() for tensor in tensors]
    gathered = []
    for pieces in ([part.indices() for part in parts], [part.values() for part in parts]):
        devices = communicator.devices or [piece.device for piece in pieces]
        inputs = [_flat(piece).to(device) for piece, device in zip(pieces, devices)]
        outputs = [[own.new_zeros(input.shape) for input in inputs] for own in inputs]
        sent, received = (
            (inputs, outputs) if _carried(communicator, inputs) else _viewed(_as_bytes, inputs, outputs)
        )
        communicator.all_gather(received, sent)
        gathered.append([[flat.view(piece.shape) for flat, piece in zip(row, pieces)] for row in outputs])
    for tensor, indices, values in zip(tensors, *gathered):
        pieces = [
            torch.sparse_coo_tensor(i, v, tensor.shape, check_invariants=False)
            for i, v in zip(indices, values)
        ]
        total = sum(pieces[1:], pieces[0]).coalesce()
        if name == "AVG":
            _divide([total.values()], len(tensors))
        tensor.copy_(total.to(tensor.device))
