"""Pickles torch's objects without losing what plain pickle loses: views, gradients and meshes."""

import copyreg
import ctypes
import pickle
from typing import Any

import torch


def reduce(value: Any) -> Any:
    """A recipe for `value`, or `NotImplemented` if its own will do."""
    kind = type(value)
    if kind is torch.storage.TypedStorage:
        # Views have one untyped storage between them, so pickle's memo keeps them together.
        return _typed_storage, (value._untyped_storage, value.dtype)
    if kind is torch.UntypedStorage and value.device.type != "meta":
        return _storage, (_contents(value), str(value.device))
    if isinstance(value, torch.Tensor):
        if kind.__name__ == "AsyncCollectiveTensor":
            return _same, (value.wait(),)
        if value.is_leaf and value.grad is not None:
            return _with_gradient, (_Recipe(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)), value.grad)
    elif kind.__name__ == "DeviceMesh" and kind.__module__.startswith("torch."):
        # Its own __setstate__ looks for process groups, which the caller does not have.
        return copyreg.__newobj__, (kind,), vars(value) | {"_pg_registry": {}}, None, None, _fill  # type: ignore[attr-defined]
    return NotImplemented


class _Recipe:
    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Any:
        return self._recipe


def _contents(storage: Any) -> Any:
    on_cpu = storage.cpu()
    if not on_cpu.nbytes():
        return bytearray()
    memory: Any = (ctypes.c_char * on_cpu.nbytes()).from_address(on_cpu.data_ptr())
    memory.owner = on_cpu
    return pickle.PickleBuffer(memory)


def _storage(data: bytearray, device: str) -> Any:
    tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    there = torch.device(device)
    if there.type == "cuda" and there.index >= torch.cuda.device_count():
        there = torch.device("cpu")  # A notebook may drive GPUs without having any.
    return tensor.to(there, copy=True).untyped_storage()


def _typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _with_gradient(tensor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    tensor.grad = gradient
    return tensor


def _same(value: Any) -> Any:
    return value


def _fill(instance: Any, state: dict[str, Any]) -> None:
    vars(instance).update(state)
