"""Moves no data. An output gets the rank's own input where that fits, and zeros where it does not.

Objects and a pipeline's votes are the exception: they decide the shapes of later calls, so they do pass
between the ranks that run.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pgworld import Backend
from pgworld.backend import Part, StandIn

_NO_OBJECT = list(pickle.dumps(None))


def _put(output: Tensor, value: Tensor | None) -> None:
    if value is None or value.numel() != output.numel():
        output.zero_()
    else:
        # The value may be a part of the output.
        output.copy_(value.reshape(output.shape).clone())


def _block(entry: Any, rank: int, size: int) -> Tensor:
    return entry[rank] if type(entry) is list else entry.reshape(size, entry.numel() // size)[rank]


def _put_no_objects(output: Tensor) -> None:
    """What an absent rank sends: first the sizes of its pickles, and then their bytes."""
    if output.dtype is torch.uint8:
        _put(output, output.new_tensor(_NO_OBJECT * (output.numel() // len(_NO_OBJECT))))
    else:
        output.fill_(len(_NO_OBJECT))


class FakeStandIn(StandIn):
    def __init__(self, size: int) -> None:
        self._size = size

    def fill(self, kind: str, source: int | None, parts: list[Part], content: str) -> None:
        if kind in ("all_reduce", "reduce") or (kind == "broadcast" and content == "replicas"):
            return
        heard = {part.rank: part.input for part in parts} if content in ("objects", "votes") else {}
        for rank, input, output in parts:
            if output is None:
                continue
            if kind in ("all_gather", "gather"):
                self._gather(output, input, heard)
            elif kind == "all_to_all":
                self._exchange(output, input)
            elif kind == "reduce_scatter" or (kind == "scatter" and rank == source):
                _put(output, _block(input, rank, self._size))
            elif source in heard:
                _put(output, heard[source][rank] if kind == "scatter" else heard[source])
            elif content == "objects":
                _put_no_objects(output)
            else:
                output.fill_(content == "votes")

    def _exchange(self, output: Any, input: Any) -> None:
        if type(output) is not list and type(input) is not list:
            return _put(output, input)
        targets = output if type(output) is list else output.tensor_split(self._size)
        for rank, target in enumerate(targets):
            _put(target, _block(input, rank, self._size))
        return None

    def _gather(self, output: Any, own: Tensor, heard: dict[int, Tensor]) -> None:
        if type(output) is list:
            for rank, target in enumerate(output):
                _put(target, heard.get(rank, own))
            return
        whole = output.contiguous()
        blocks = whole.view(self._size, own.numel())
        blocks.copy_(own.flatten().clone())
        for rank, value in heard.items():
            blocks[rank].copy_(value.flatten())
        if whole is not output:
            output.copy_(whole)


class FakeBackend(Backend):
    def connect(self, ranks: Sequence[int]) -> StandIn:
        return FakeStandIn(len(ranks))
