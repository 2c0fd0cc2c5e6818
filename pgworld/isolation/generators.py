"""The global random generators of torch, Python and NumPy."""

import ctypes
import functools
import hashlib
import operator
import random
import struct
from typing import Any

import numpy as np
import torch

from pgworld.errors import UnsupportedError
from pgworld.isolation.slots import Slot, Spread, attribute_slot, fixed
from pgworld.patching import find

get_bit_generator, set_bit_generator = (find(f"numpy.random:{verb}_bit_generator") for verb in ("get", "set"))
_TWISTER_BYTES = 624 * 4 + 4
_RANKS_TWISTER = np.random.MT19937(0)
"""Stands behind `numpy.random` in every rank. Its state is swapped; making one for each rank is slow."""


def seed_rank(seed: int, rank: int) -> None:
    """Give this rank its own streams, the same ones on every host."""
    for slot, state in zip(SLOTS, _seeded_states(seed, rank)):
        slot.write(state)


@functools.lru_cache(maxsize=128)
def _seeded_states(seed: int, rank: int) -> list[Any]:
    digest = hashlib.blake2b(f"{seed} {rank}".encode(), digest_size=12).digest()
    for_torch, for_python, for_numpy = struct.unpack("3I", digest)
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    set_bit_generator(_RANKS_TWISTER)
    np.random.seed(for_numpy)
    return [slot.read() for slot in SLOTS]


def _memory_slot(address: int, size: int) -> Slot:
    # Copying the bytes takes 0.1 us, where the libraries' own calls take from 1 us (torch) to 60 us (NumPy).
    view = memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
    write = functools.partial(operator.setitem, view, slice(None))
    return Slot(view.tobytes, write, bytes, Spread.NOBODY, is_generator=True)


def _python_twister() -> Slot:
    header = object.__basicsize__
    if find("_random:Random").__basicsize__ - header not in range(_TWISTER_BYTES, _TWISTER_BYTES + 8):
        raise UnsupportedError("pgworld does not know the layout of this Python's random.Random")
    return _memory_slot(id(find("random:_inst")) + header, _TWISTER_BYTES)


def _numpy_spare_normal() -> Slot:
    """NumPy draws normals in pairs and keeps the second, outside the bit generator."""
    probe, marker = np.random.RandomState(_RANKS_TWISTER), 0.123456789
    state = probe.get_state(legacy=False)
    probe.set_state({**state, "has_gauss": 1, "gauss": marker})
    # The struct holds an int flag, then the double.
    offset = ctypes.string_at(id(probe), type(probe).__basicsize__).index(struct.pack("d", marker)) - 8
    return _memory_slot(id(find("numpy.random.mtrand:_rand")) + offset, 16)


def _torch_twister() -> Slot:
    probe, marker = torch.Generator(), 0x1234_5678_9ABC_DEF0
    probe.manual_seed(marker)
    # The engine begins with its seed. The two normals that torch keeps in reserve follow it.
    offset = ctypes.string_at(probe._cdata, 256).index(struct.pack("Q", marker))
    size = 8 + 12 + 624 * 4 + 4 + 8 + 16
    copy = torch.Generator()
    for dtype in (torch.float32, torch.float64):
        torch.empty(1, dtype=dtype, device="cpu").normal_(generator=probe)
    ctypes.memmove(copy._cdata + offset, probe._cdata + offset, size)
    if not torch.equal(copy.get_state(), probe.get_state()):
        raise UnsupportedError(
            f"pgworld does not know how torch {torch.__version__} lays out its CPU generator"
        )
    return _memory_slot(torch.default_generator._cdata + offset, size)


SLOTS = [
    _torch_twister(),
    _python_twister(),
    attribute_slot(find("random:_inst"), "gauss_next", spread=Spread.NOBODY),
    Slot(get_bit_generator, set_bit_generator, spread=Spread.NOBODY),
    _memory_slot(_RANKS_TWISTER.ctypes.state_address, _TWISTER_BYTES),
    _numpy_spare_normal(),
]
DECLARATIONS = [fixed(slot) for slot in SLOTS]
