"""Pickles torch's objects without losing what plain pickle loses: views, gradients and meshes."""

import pickle
from typing import Any

import torch

from pgworld.isolation.changes import memory_of


def reduce(value: Any) -> Any:
    """A recipe for `value`, or `NotImplemented` if its own will do."""
    kind = type(value)
    if kind is torch.storage.TypedStorage:
        # Views have one untyped storage between them, so pickle's memo keeps them together.
        return _typed_storage, (value._untyped_storage, value.dtype)
    if kind is torch.UntypedStorage and value.device.type != "meta":
        return _storage, (pickle.PickleBuffer(memory_of(value)), str(value.device))
    if isinstance(value, torch.Tensor):
        if kind.__name__ == "AsyncCollectiveTensor":
            return _same, (value.wait(),)
        gradient = value.grad if value.is_leaf else None
        if kind.__name__ == "DTensor":
            # torch's recipe fails if the shard does not start its storage, as FSDP's gradients do not.
            flags = value.requires_grad, isinstance(value, torch.nn.Parameter)
            return _dtensor, (kind, value._local_tensor, value._spec, *flags, gradient)
        if gradient is not None:
            return _with_gradient, (_Recipe(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)), gradient)
    elif kind.__name__ == "DeviceMesh" and kind.__module__.startswith("torch."):
        # Its own __setstate__ looks for process groups, which the caller does not have.
        return by_attributes(kind, vars(value) | {"_pg_registry": {}})
    return NotImplemented


def by_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    """A recipe that runs none of the class's code."""
    return _blank, (kind,), attributes, None, None, _fill


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _Recipe:
    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Any:
        return self._recipe


def _storage(data: bytearray, device: str) -> Any:
    tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    there = torch.device(device)
    if there.type == "cuda" and there.index >= torch.cuda.device_count():
        there = torch.device("cpu")  # A notebook may drive GPUs without having any.
    return tensor.to(there, copy=True).untyped_storage()


def _typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _dtensor(kind: Any, shard: Any, spec: Any, requires_grad: bool, is_parameter: bool, gradient: Any) -> Any:
    tensor = kind(shard.detach(), spec, requires_grad=requires_grad)
    return _with_gradient(torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor, gradient)


def _with_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    tensor.grad = gradient
    return tensor


def _same(value: Any) -> Any:
    return value


def _fill(instance: Any, state: dict[str, Any]) -> None:
    vars(instance).update(state)
