"""Reductions that a library lacks, as ones that it has."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pgworld.collectives.backend import Communicator
from pgworld.errors import UnsupportedError

_SIGN_BIT = torch.iinfo(torch.int64).min
_ON_SINGLE_BITS = {"BAND": "MIN", "BOR": "MAX", "BXOR": "SUM"}


class Detour(NamedTuple):
    """`encode` makes a new tensor of `dtype`, the library reduces those with `op`, and `decode` reads one."""

    dtype: torch.dtype
    op: str
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] = lambda tensor: tensor


def as_bytes(tensor: Tensor) -> Tensor:
    # A tensor of one element counts as contiguous whatever its stride, but `view` wants a stride of 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _widened(dtype: torch.dtype, op: str) -> Detour:
    if dtype is torch.uint64:
        # Flipping the top bit makes signed comparison give the unsigned order.
        flip = _SIGN_BIT if op in ("MIN", "MAX") else 0
        return Detour(torch.int64, op, lambda t: t.view(torch.int64) ^ flip, lambda t: (t ^ flip).view(dtype))
    if dtype.is_complex:
        wide = torch.complex128 if dtype is torch.complex128 else torch.complex64
    elif dtype.is_floating_point:
        wide = torch.float64 if dtype is torch.float64 else torch.float32
    else:
        wide = torch.int64
    return Detour(wide, op, lambda tensor: tensor.to(wide, copy=True))


def _in_halves(wide: Detour) -> Detour:
    def encode(tensor: Tensor) -> Tensor:
        return torch.view_as_real(wide.encode(tensor)).view(-1)

    return Detour(
        wide.dtype.to_real(), "SUM", encode, lambda tensor: torch.view_as_complex(tensor.view(-1, 2))
    )


def _bit_by_bit(dtype: torch.dtype, op: str) -> Detour:
    def shifts(tensor: Tensor) -> Tensor:
        return torch.arange(8, dtype=torch.uint8, device=tensor.device)

    def encode(tensor: Tensor) -> Tensor:
        return (as_bytes(tensor).unsqueeze(1) >> shifts(tensor) & 1).view(-1)

    def decode(bits: Tensor) -> Tensor:
        return ((bits.view(-1, 8) & 1) << shifts(bits)).sum(1, dtype=torch.uint8).view(dtype)

    return Detour(torch.uint8, _ON_SINGLE_BITS[op], encode, decode)


def choose(communicator: Communicator, dtype: torch.dtype, op: str) -> Detour:
    wide = _widened(dtype, op)
    detours = [Detour(dtype, op, torch.clone), wide]
    if dtype.is_complex and op == "SUM":
        detours.append(_in_halves(wide))
    if op in _ON_SINGLE_BITS:
        detours.append(_bit_by_bit(dtype, op))
    for detour in detours:
        if communicator.reduces(detour.dtype, detour.op):
            return detour
    raise UnsupportedError(f"this backend cannot reduce {dtype} with ReduceOp.{op}")
