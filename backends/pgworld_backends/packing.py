"""For libraries that take one buffer and its counts where pgworld has a list of tensors."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def even(tensors: Sequence[Tensor]) -> bool:
    return len(set(counts(tensors))) == 1


def _span(tensors: Sequence[Tensor]) -> Tensor | None:
    """One view of them all, if they lie end to end, as the pieces of a split tensor do."""
    first, storage = tensors[0], tensors[0].untyped_storage().data_ptr()
    offsets = list(itertools.accumulate(counts(tensors), initial=first.storage_offset()))
    for tensor, offset in zip(tensors, offsets):
        if tensor.storage_offset() != offset or tensor.untyped_storage().data_ptr() != storage:
            return None
    return first.as_strided((offsets[-1] - offsets[0],), (1,))


def packed(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors end to end, to be read."""
    span = _span(tensors)
    return torch.cat([tensor.view(-1) for tensor in tensors]) if span is None else span


@contextlib.contextmanager
def unpacking(rows: Sequence[Sequence[Tensor]]) -> Iterator[list[Tensor]]:
    """A buffer for each row of tensors. What is written to it is in them when the block ends."""
    spans = list(map(_span, rows))
    buffers = [row[0].new_empty(sum(counts(row))) if span is None else span for row, span in zip(rows, spans)]
    yield buffers
    for row, span, buffer in zip(rows, spans, buffers):
        if span is None:
            torch._foreach_copy_([tensor.view(-1) for tensor in row], buffer.split(counts(row)))
