"""On the fake backend, collectives under FakeTensorMode are matched, numbered and traced like any others.

The mode answers an operator itself, so such calls never reach the kernels of `operators`.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils import _pytree as pytree

from pgworld.collectives import fsdp_chunks
from pgworld.collectives.standing_in import OBJECT_COLLECTIVES
from pgworld.collectives.work import unseen
from pgworld.isolation.rank import current_state
from pgworld.patching import Patches
from pgworld.source import find_site

_FUNCTIONAL = ("_c10d_functional", "_dtensor")
_INTEGERS = (torch.int32, torch.int64)
_ARANGE = torch.ops.aten.arange.default
_IN_CPP = torch._C.DispatchKey.CompositeExplicitAutograd


def _is_run_for_real() -> bool:
    """Compilers and exporters use the mode too, to trace a call that they do not make."""
    state = current_state()
    return (
        state is not None
        and not state.endpoint.exchange.options.real_values
        and not torch.compiler.is_compiling()
        and torch._guards.TracingContext.try_get() is None
        and not torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def outlines(arguments: Any) -> Any:
    """The arguments with meta tensors in place of theirs, which can be split without any mode seeing it."""
    with unseen():
        return pytree.tree_map_only(Tensor, _outline, arguments)


class _Local(threading.local):
    bookkeeping = False


_local = _Local()


def _mode_is_on() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None and _is_run_for_real()


def _outside_the_mode(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with unset_fake_temporarily() if _mode_is_on() else contextlib.nullcontext():
        return original(*args, **kwargs)


def _keep_books(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DDP reads the sizes and indices that it exchanges, so those stay real while its buckets do not."""
    if not _mode_is_on():
        return original(*args, **kwargs)
    before, _local.bookkeeping = _local.bookkeeping, True
    try:
        return original(*args, **kwargs)
    finally:
        _local.bookkeeping = before


def _numbers_a_mesh() -> bool:
    """Programs import `init_device_mesh` by name, so it cannot be wrapped."""
    return _is_run_for_real() and find_site(sys._getframe()).passes("init_device_mesh")


def _tensors(args: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]


def _only_integers(args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = _tensors(args)
    dtypes = [tensor.dtype for tensor in tensors] or [kwargs.get("dtype") or torch.float32]
    return not any(isinstance(t, FakeTensor) for t in tensors) and all(d in _INTEGERS for d in dtypes)


def install(patches: Patches, kernel_for: Callable[[Any, str], Callable[..., Any] | None]) -> None:
    """`kernel_for` is given a c10d operator and a device type."""

    def dispatch(
        original: Callable[..., Any], mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, namespace = kwargs or {}, getattr(operator, "namespace", None)
        if (_local.bookkeeping and _only_integers(args, kwargs)) or (
            operator is _ARANGE and _numbers_a_mesh()
        ):
            return operator(*args, **kwargs)
        if (namespace != "c10d" and namespace not in _FUNCTIONAL) or not _is_run_for_real():
            return original(mode, operator, types, args, kwargs)
        tensors = _tensors(args)
        if not all(type(tensor) is Tensor or isinstance(tensor, FakeTensor) for tensor in tensors):
            return original(mode, operator, types, args, kwargs)  # A subclass unwraps itself first.
        if namespace == "c10d":
            kernel = kernel_for(operator, tensors[0].device.type if tensors else "cpu")
            result = kernel(*args) if kernel else NotImplemented
            if result is not NotImplemented:
                return result
        elif operator.has_kernel_for_dispatch_key(_IN_CPP):
            # That kernel makes the output, and calls a c10d operator, which comes back here.
            with mode:
                return operator._op_dk(_IN_CPP, *args, **kwargs)
        return original(mode, operator, types, args, kwargs)

    patches.wrap("torch._subclasses.fake_tensor:FakeTensorMode.dispatch", dispatch)
    patches.wrap("torch.distributed:_verify_params_across_processes", _keep_books)
    patches.wrap("torch.distributed:Reducer._rebuild_buckets", _keep_books)
    patches.wrap("torch.distributed.device_mesh:DeviceMesh.__init__", _outside_the_mode)
    for name in OBJECT_COLLECTIVES:
        patches.wrap_decorated(f"torch.distributed.distributed_c10d:{name}", _outside_the_mode)
    fsdp_chunks.install(patches)
