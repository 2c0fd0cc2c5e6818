"""The data of a check. Every rank can work out every other's, so expected values need no communication."""

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgworld.patching import find

_FACTOR = 2.0
_BLANK = 0x77
"""Each byte of an output that has not been written. No expected element consists of it."""
_COMBINE = {
    **dict.fromkeys(("SUM", "AVG", "PREMUL_SUM"), torch.add),
    **{"PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum},
    **{"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor},
}


@dataclasses.dataclass(frozen=True)
class Form:
    """One way to call a collective. `shape` is that of what one rank has for one other."""

    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    shape: tuple[int, ...] = (5,)
    strided: bool = False
    uneven: bool = False
    asynchronous: bool = False
    subgroup: bool = False
    first_is_root: bool = False
    inference: bool = False

    def __str__(self) -> str:
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Form, name)]
        return ", ".join(changed) or "plain"


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1))
    return flat.view(torch.uint8).view(tensor.numel(), tensor.itemsize).cpu()


class Scene:
    """One rank's view of a check."""

    def __init__(self, form: Form, group: Any, device: str, reduces: bool) -> None:
        self.form, self.group, self.device, self._reduces = form, group, device, reduces
        self.rank, self.size = group.rank(), group.size()
        self.ranks = range(self.size)
        self.root = 0 if form.first_is_root else self.size - 1
        self.options = {"group": group, "async_op": form.asynchronous}
        premultiplied = form.op == "PREMUL_SUM"
        self.op = (
            find("torch.distributed:_make_nccl_premul_sum")(_FACTOR)
            if premultiplied
            else getattr(dist.ReduceOp, form.op)
        )
        self._read_only: list[tuple[Tensor, Tensor]] = []

    def value(self, source: int, destination: int = 0, length: int = 0) -> Tensor:
        """What `source` has for `destination`. In an uneven form `length` picks its size, which may be 0."""
        shape = ((2 * length + 1) % 5,) if self.form.uneven else self.form.shape
        dtype, places = self.form.dtype, torch.arange(math.prod(shape)).view(shape)
        numbers = (places * 7 + source * 31 + destination * 11 + places * source) % 101
        if dtype is torch.bool:
            return numbers % 3 > 0
        if self._reduces:  # Small, so that a product stays exact.
            numbers = (numbers % 3 + 1) * (1 - 2 * (numbers % 4 == 0) * dtype.is_signed)
        return (numbers * (1 + 2j) if dtype.is_complex else numbers).to(dtype)

    def reduced(self, destination: int = 0, length: int = 0) -> Tensor:
        dtype, op = self.form.dtype, self.form.op
        wide = torch.float64 if dtype.is_floating_point else torch.int64
        values = [self.value(rank, destination, length) for rank in self.ranks]
        total = functools.reduce(
            _COMBINE[op], [v.to(torch.complex128 if dtype.is_complex else wide) for v in values]
        )
        if op == "AVG":
            total = total / self.size
        return (total * _FACTOR if op == "PREMUL_SUM" else total).to(dtype)

    def own(self, value: Tensor) -> Tensor:
        """A tensor of this rank's that holds the value, laid out as the form asks."""
        if not self.form.strided:
            return value.to(self.device, copy=True)
        return torch.empty(*value.shape, 2, dtype=value.dtype, device=self.device)[..., 1].copy_(value)

    def input(self, value: Tensor) -> Tensor:
        """Like `own`, for a tensor that the collective must leave alone."""
        self._read_only.append((self.own(value), value))
        return self._read_only[-1][0]

    def blank(self, like: Tensor) -> Tensor:
        filled = torch.full((like.nbytes,), _BLANK, dtype=torch.uint8)
        return self.own(filled.view(like.dtype).view(like.shape) if like.numel() else like)

    def finish(self, work: Any) -> None:
        if self.form.asynchronous:
            work.wait()

    def judge(self, results: list[tuple[Tensor, Tensor]], real: bool) -> None:
        for tensor, value in self._read_only:
            if not torch.equal(_bytes(tensor), _bytes(value)):
                raise AssertionError(f"an input changed from {value} to {tensor}")
        for tensor, value in results:
            if not real:
                if (_bytes(tensor) == _BLANK).all(1).any():
                    raise AssertionError(f"an output was left uninitialised: {tensor}")
            elif self.form.op == "AVG" and value.is_floating_point():
                torch.testing.assert_close(tensor.cpu(), value)
            elif not torch.equal(_bytes(tensor), _bytes(value)):
                raise AssertionError(f"expected {value}, but got {tensor}")
