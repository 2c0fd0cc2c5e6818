"""Puts Python kernels over the c10d operators, for the whole process.

They stand at the `BackendSelect` key: beneath the dispatch modes, and just above torch's own kernels. To
replace those instead would mean calling them with the GIL held, which deadlocks against Gloo's threads. The
key takes one kernel, so the layers of everyone who wants it are chained, with the latest outermost.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pgworld.patching import Patches, find

DEVICES = {"CPU": "cpu", "CUDA": "cuda", "SparseCPU": "sparse cpu", "SparseCUDA": "sparse cuda"}
Kernel = Callable[..., Any]
"""Takes a `DispatchKeySet`, and then the operator's arguments."""
Layer = Mapping[str, Callable[[Kernel], Kernel]]
"""For an operator's name, what makes this layer's kernel from the one beneath it."""

_KEY = torch._C.DispatchKey.BackendSelect
_BENEATH = find("torch._C:_dispatch_keyset_full_after")(_KEY)
_layers: list[Layer] = []
_registration = Patches()


def device_finder(operator: Any) -> Callable[[int], str | None]:
    """From a key set's `raw_repr()` to a device. None if torch has no kernel there, or it moves no data."""

    @functools.cache
    def device_of(raw: int) -> str | None:
        key = (torch._C.DispatchKeySet.from_raw_repr(raw) & _BENEATH).highestPriorityTypeId()
        return DEVICES.get(key.name) if operator.has_kernel_for_dispatch_key(key) else None

    return device_of


@functools.cache
def _torchs_own(name: str) -> Kernel:
    redispatch = find(f"torch:ops.c10d.{name}.default._handle.redispatch_boxed")
    return lambda keys, *arguments: redispatch(keys & _BENEATH, *arguments)


def _register() -> None:
    _registration.undo()
    if _layers:
        # `torch.library.Library` wraps this in checks that would be a fifth of a small world's start.
        library = find("torch._C:_dispatch_library")("IMPL", "c10d", "")
        _registration.on_undo(library.reset)
        for name in _layers[0]:
            kernel = functools.reduce(lambda below, layer: layer[name](below), _layers, _torchs_own(name))
            library.impl(name, _KEY, kernel, with_keyset=True)


def add(patches: Patches, layer: Layer) -> None:
    _layers.append(layer)
    patches.on_undo(_register)
    patches.on_undo(functools.partial(_layers.remove, layer))
    _register()
