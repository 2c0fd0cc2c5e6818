"""Moves bytes by copying between the ranks' tensors. Reductions go in rank order, so results repeat."""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from pgworld import Backend, Communicator

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_WITH_ARITHMETIC = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_CACHED_BYTES = 1 << 21
_LEAST_BLOCK_BYTES = 1 << 18
_copy = torch._foreach_copy_


def _in_blocks(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Corresponding pieces of the tensors, small enough to stay in the cache from one pass to the next."""
    first = tensors[0]
    size = max(_CACHED_BYTES // len(tensors), _LEAST_BLOCK_BYTES)
    if first.nbytes <= 2 * size or not first.is_cpu:
        return iter((tensors,))
    return zip(*(tensor.view(-1).split(size // first.itemsize) for tensor in tensors))


def _fold(inputs: Sequence[Tensor], op: str, output: Tensor | None = None) -> Tensor:
    """Reduce into `output`, which may be the first or second input, or else into a new tensor."""
    first, combine = inputs[0], _COMBINE[op]
    if not first.is_cpu:
        inputs = [tensor.to((first if output is None else output).device) for tensor in inputs]
    if len(inputs) == 1:
        return first.clone() if output is None else output.copy_(first)
    total = combine(inputs[0], inputs[1], out=output)
    for tensor in inputs[2:]:
        combine(total, tensor, out=total)
    return total


def _spread(source: Tensor, targets: Sequence[Tensor]) -> None:
    if targets:
        for block, *others in _in_blocks([source, *targets]):
            _copy(others, [block] * len(others))


class MemoryCommunicator(Communicator):
    def reduces(self, dtype: torch.dtype, op: str) -> bool:
        return dtype in _WITH_ARITHMETIC

    def all_reduce(self, tensors: list[Tensor], op: str) -> None:
        if len(tensors) > 1:
            for blocks in _in_blocks(tensors):
                _copy(blocks[1:], [_fold(blocks, op, blocks[0])] * (len(blocks) - 1))

    def reduce(self, tensors: list[Tensor], op: str, root: int) -> None:
        for blocks in _in_blocks(tensors):
            blocks[root].copy_(_fold(blocks, op, blocks[root] if root < 2 else None))

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        _spread(tensors[root], tensors[:root] + tensors[root + 1 :])

    def all_gather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
        for input, targets in zip(inputs, zip(*outputs)):
            _spread(input, targets)

    def all_gather_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        if outputs[0].nbytes > _CACHED_BYTES:
            return super().all_gather_single(outputs, inputs)
        _copy(outputs[0].tensor_split(len(inputs)), inputs)
        return _spread(outputs[0], outputs[1:])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], op: str) -> None:
        for output, sources in zip(outputs, zip(*inputs)):
            for target, *blocks in _in_blocks([output, *sources]):
                _fold(blocks, op, target)

    def reduce_scatter_single(self, outputs: list[Tensor], inputs: list[Tensor], op: str) -> None:
        if inputs[0].nbytes > _CACHED_BYTES:
            return super().reduce_scatter_single(outputs, inputs, op)
        return _copy(outputs, _fold(inputs, op).tensor_split(len(outputs)))

    def gather(self, outputs: list[Tensor], inputs: list[Tensor], root: int) -> None:
        _copy(outputs, inputs)

    scatter = gather

    def all_to_all(self, outputs: list[list[Tensor]], inputs: list[list[Tensor]]) -> None:
        for targets, sources in zip(outputs, zip(*inputs)):
            _copy(targets, sources)

    def all_to_all_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        whole = inputs[0].nbytes
        piece = whole // len(inputs)
        if not inputs[0].is_cpu or not 0 < piece < _LEAST_BLOCK_BYTES:
            return super().all_to_all_single(outputs, inputs)
        # There is a piece for each pair of ranks, and making views of small ones costs more than the copies.
        targets = [output.data_ptr() for output in outputs]
        for offset, input in zip(range(0, whole, piece), inputs):
            for source, target in zip(itertools.count(input.data_ptr(), piece), targets):
                ctypes.memmove(target + offset, source, piece)
        return None

    def transfer(self, output: Tensor, destination: int, input: Tensor, source: int) -> None:
        output.copy_(input)


class MemoryBackend(Backend):
    def connect(self, ranks: Sequence[int]) -> Communicator:
        return MemoryCommunicator()
