"""Tells whether the caller has changed a value since ranks were given their copies."""

import ctypes
import itertools
import operator
import pickle
import random
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest as digest_of

from pgworld.isolation.copies import Survey


def memory_of(storage: torch.UntypedStorage) -> Any:
    """The storage's bytes as a buffer. Those of a CPU storage are not copied."""
    on_cpu = storage.cpu()
    if not on_cpu.nbytes() or not on_cpu.data_ptr():
        return bytearray()
    memory: Any = (ctypes.c_char * on_cpu.nbytes()).from_address(on_cpu.data_ptr())
    memory.owner = on_cpu
    return memory


class Snapshot:
    """A value at one moment. What is inside tensors, modules and the like counts only with `inside_too`."""

    def __init__(self, survey: Survey, inside_too: bool) -> None:
        self._root = survey.root
        self._parts = survey.outline + survey.insides if inside_too else survey.outline
        self._digests: dict[int, bytes] = {}
        self._contents: list[Any] = [
            digest_of(v) if isinstance(v, bytearray) else repr(v) for v in survey.opaque
        ]
        if inside_too:
            with torch._C.DisableTorchFunction():
                self._contents += map(self._inside, survey.owned.values())

    def matches(self, earlier: "Snapshot") -> bool:
        these, those = self._parts, earlier._parts
        return (
            self._root is earlier._root
            and list(map(len, these)) == list(map(len, those))
            and all(map(operator.is_, itertools.chain(*these), itertools.chain(*those)))
            and self._contents == earlier._contents
        )

    def _inside(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.is_inference() or value._version, value.requires_grad, self._elements(value)
        if isinstance(value, np.ndarray):
            in_one_piece = value.flags.c_contiguous and value.dtype.kind in "biufc"
            return value.shape, value.dtype, digest_of(value.data if in_one_piece else value.tobytes())
        if isinstance(value, torch.Generator):
            return value.get_state().numpy().tobytes()
        if isinstance(value, np.random.Generator):
            return pickle.dumps(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return pickle.dumps(value.get_state(legacy=False))
        return value.getstate() if isinstance(value, random.Random) else None

    def _elements(self, tensor: torch.Tensor) -> Any:
        """A write through `.data` or numpy leaves the version as it was."""
        wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps_others or tensor.is_meta or tensor.is_nested or not torch._C._has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        if storage._cdata not in self._digests:
            self._digests[storage._cdata] = digest_of(memory_of(storage))
        return (
            tensor.dtype,
            tensor.size(),
            tensor.stride(),
            tensor.storage_offset(),
            self._digests[storage._cdata],
        )
