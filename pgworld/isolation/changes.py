"""Tells what the caller has changed in a value since ranks were given their copies."""

import collections
import ctypes
import itertools
import operator
import pickle
import random
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest as digest_of

from pgworld.isolation.copies import Survey, parts_of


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
        self.survey = survey
        parts = survey.outline | survey.insides if inside_too else survey.outline
        self._parts = {key: found for key, found in parts.items() if key in survey.copied}
        self._opaque = {key: v for key, v in (survey.opaque | survey.owned).items() if key in self._parts}
        self._contents = self._read_contents()

    def outdated(self) -> set[int]:
        """The ids of the objects that have changed since, and of all that hold one of them."""
        values = self.survey.copied
        changed = [key for key, parts in self._parts.items() if _differ(parts, parts_of(values[key]) or [])]
        changed += [key for key, now in self._read_contents().items() if now != self._contents[key]]
        holders = collections.defaultdict(list)
        for key, parts in self._parts.items() if changed else ():
            for part in self._parts.keys() & map(id, parts):
                holders[part].append(key)
        for key in changed:
            changed += holders.pop(key, ())
        return set(changed)

    def _read_contents(self) -> dict[int, Any]:
        digests: dict[int, bytes] = {}
        with torch._C.DisableTorchFunction():
            return {key: _contents(value, digests) for key, value in self._opaque.items()}


def _differ(these: list[Any], those: list[Any]) -> bool:
    return len(these) != len(those) or not all(map(operator.is_, these, those))


def _contents(value: Any, digests: dict[int, bytes]) -> Any:
    """What can change in `value` while its parts stay the same."""
    match value:
        case torch.Tensor():
            return value.is_inference() or value._version, value.requires_grad, _elements(value, digests)
        case np.ndarray():
            in_one_piece = value.flags.c_contiguous and value.dtype.kind in "biufc"
            return value.shape, value.dtype, digest_of(value.data if in_one_piece else value.tobytes())
        case bytearray():
            return digest_of(value)
        case itertools.count():
            return repr(value)
        case torch.Generator():
            return value.get_state().numpy().tobytes()
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return pickle.dumps(value.bit_generator.state)
        case np.random.RandomState():
            return pickle.dumps(value.get_state(legacy=False))
    return None


def _elements(tensor: torch.Tensor, digests: dict[int, bytes]) -> Any:
    """A write through `.data` or numpy leaves the version as it was."""
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps_others or tensor.is_meta or tensor.is_nested or not torch._C._has_storage(tensor):
        return None
    storage = tensor.untyped_storage()
    if storage._cdata not in digests:
        digests[storage._cdata] = digest_of(memory_of(storage))
    return tensor.dtype, tensor.size(), tensor.stride(), tensor.storage_offset(), digests[storage._cdata]
