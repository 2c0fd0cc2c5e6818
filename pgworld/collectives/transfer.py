"""Hands a round to a backend, in the few forms that the backend protocol promises."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pgworld.collectives import detours, standing_in
from pgworld.collectives.backend import Communicator, ProcessCommunicator, StandIn, deliver
from pgworld.collectives.call import Call, each_tensor
from pgworld.collectives.groups import Round
from pgworld.collectives.work import unseen
from pgworld.patching import find

_storage_of = find("torch._C:_storage_id")
_without_overrides = find("torch._C:DisableTorchFunction")
_set_profiled = find("torch.autograd:_enable_record_function")
_below_autograd = find("torch._C:_AutoDispatchBelowAutograd")


def move(communicator: Communicator | StandIn, round: Round) -> None:
    calls = round.calls
    first = calls[0]
    # This is every member's work, so it stays out of the profile of the rank that happens to do it.
    _set_profiled(False)
    try:
        with unseen(), _without_overrides():
            if not communicator.moves_data:
                return standing_in.fill(communicator, calls)
            if not first.inputs:
                return communicator.barrier()
            for part in range(len(first.inputs)):
                inputs = [call.inputs[part] for call in calls]
                outputs = inputs if first.outputs is first.inputs else [call.outputs[part] for call in calls]
                if round.agreement.sparse:
                    with _below_autograd():  # Adding sparse tensors insists on it.
                        _all_reduce_sparse(communicator, inputs, first.signature.reduce_op)
                elif round.agreement.plain and (
                    not communicator.devices or _in_place(communicator.devices, calls)
                ):
                    _move_dense(communicator, calls, inputs, outputs)
                else:
                    _move_through_flat(communicator, calls, inputs, outputs)
        return None
    finally:
        _set_profiled(True)


def start_message(communicator: ProcessCommunicator, call: Call) -> Callable[[], None]:
    """Post a send or receive whose other end is in another process. The result waits for it."""
    assert call.peer is not None
    tensor, own = call.inputs[0], call.member.rank
    with unseen(), _without_overrides():
        flat = _flat(tensor)
        ends = (own, call.peer) if call.writes else (call.peer, own)
        wait = communicator.start_message(detours.as_bytes(flat), *ends, call.tag)

    def finish() -> None:
        wait()
        if call.writes and not tensor.is_contiguous():
            with unseen(), _without_overrides():
                tensor.copy_(flat.view(tensor.shape))

    return finish


def _each(function: Callable[[Tensor], Tensor], entry: Any) -> Any:
    if entry is None:
        return None
    return list(map(function, entry)) if type(entry) is list else function(entry)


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


def _carried(communicator: Communicator, entries: list[Any]) -> bool:
    first = entries[0]
    return communicator.carries((first[0] if type(first) is list else first).dtype)


def _apart(call: Call, input: Any, output: Any) -> Any:
    """The input, or a copy of it if the operation would write over it."""
    if input is None or output is None:
        return input
    if type(input) is not list and type(output) is not list:
        if _storage_of(input) != _storage_of(output):
            return input
        in_its_place = output.data_ptr() + call.member.rank * input.nbytes == input.data_ptr()
        return input if in_its_place and call.signature.kind == "all_gather" else input.clone()
    written = set(map(_storage_of, output if type(output) is list else [output]))
    if written.isdisjoint(map(_storage_of, input if type(input) is list else [input])):
        return input
    return _each(lambda tensor: tensor.clone() if _storage_of(tensor) in written else tensor, input)


def _blocks(entry: Any, count: int) -> list[Tensor]:
    return entry if type(entry) is list else list(entry.view(-1).tensor_split(count))


def _size(call: Call) -> int:
    return len(call.member.group.ranks)


def _rows(entries: list[Any], call: Call) -> list[list[Tensor]]:
    return [_blocks(entry, _size(call)) for entry in entries]


def _roots_blocks(call: Call, entries: list[Any]) -> list[Tensor]:
    for entry in entries:
        if entry is not None:
            return _blocks(entry, _size(call))
    return []


def _move_dense(communicator: Communicator, calls: list[Call], inputs: list[Any], outputs: list[Any]) -> None:
    first = calls[0]
    root: Any
    kind, root, reduce_op = first.signature[:3]
    if outputs is not inputs:
        inputs = list(map(_apart, calls, inputs, outputs))
    if reduce_op is not None:
        return _reduce(communicator, calls, inputs, outputs, reduce_op)
    if not _carried(communicator, outputs if kind == "scatter" else inputs):
        inputs, outputs = _viewed(detours.as_bytes, inputs, outputs)
    if kind == "all_gather":
        if list in map(type, outputs):
            communicator.all_gather(_rows(outputs, first), inputs)
        else:
            communicator.all_gather_single(outputs, inputs)
    elif kind == "broadcast":
        communicator.broadcast(inputs, root)
    elif kind == "gather":
        communicator.gather(_roots_blocks(first, outputs), inputs, root)
    elif kind == "scatter":
        communicator.scatter(outputs, _roots_blocks(first, inputs), root)
    elif kind == "all_to_all":
        if list in map(type, inputs + outputs):
            communicator.all_to_all(_rows(outputs, first), _rows(inputs, first))
        else:
            communicator.all_to_all_single(outputs, inputs)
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
            _divide([output for call, output in zip(calls, outputs) if call.writes], _size(calls[0]))
        return
    detour = detours.choose(communicator, outputs[0].dtype, op)

    def staged(call: Call, entry: Any) -> Any:
        entry = _each(detour.encode, entry)
        return (
            entry if call.factor is None else _each(lambda tensor: tensor.copy_(tensor * call.factor), entry)
        )

    wide_inputs = list(map(staged, calls, inputs))
    wide_outputs = wide_inputs if outputs is inputs else list(map(staged, calls, outputs))
    _reduce_natively(communicator, calls[0], wide_inputs, wide_outputs, detour.op)
    for call, output, wide in zip(calls, outputs, wide_outputs):
        if call.writes:
            if name == "AVG":
                _divide([wide], _size(call))
            output.copy_(detour.decode(wide).view(output.shape))


def _reduce_natively(
    communicator: Communicator, call: Call, inputs: list[Any], outputs: list[Any], op: str
) -> None:
    root: Any
    kind, root = call.signature[:2]
    if kind == "all_reduce":
        communicator.all_reduce(inputs, op)
    elif kind == "reduce":
        communicator.reduce(inputs, op, root)
    elif list in map(type, inputs):
        communicator.reduce_scatter(outputs, _rows(inputs, call), op)
    else:
        communicator.reduce_scatter_single(outputs, inputs, op)


def _divide(tensors: list[Tensor], count: int) -> None:
    if tensors and (tensors[0].is_floating_point() or tensors[0].is_complex()):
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
            (inputs, outputs)
            if _carried(communicator, inputs)
            else _viewed(detours.as_bytes, inputs, outputs)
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
