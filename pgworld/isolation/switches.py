"""torch's process-wide switches that live in C++."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pgworld.isolation.slots import Declaration, Slot, fixed, switch
from pgworld.patching import Patches, find

_C = torch._C
_PLAIN = (
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "nnpack_enabled",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "deterministic_fill_uninitialized_memory",
    "sdp_priority_order",
    "math_sdp_allow_fp16_bf16_reduction",
    "cublas_allow_fp16_accumulation",
    "warnAlways",
    "qengine",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_PRECISIONS = [("generic", "all")] + [
    (backend, op) for backend in ("mkldnn", "cuda") for op in ("all", "matmul", "conv", "rnn")
]


_precision_of = _C._get_fp32_precision_getter
_BACKENDS, _OPS = zip(*_PRECISIONS)


def _read_precision() -> tuple[Any, ...]:
    """Both of torch's interfaces. The older one refuses to answer once the newer one contradicts it."""
    try:
        matmul = _C._get_float32_matmul_precision()
    except RuntimeError:
        matmul = None
    try:
        cudnn = _C._get_cudnn_allow_tf32()
    except RuntimeError:
        cudnn = None
    return matmul, cudnn, list(map(_precision_of, _BACKENDS, _OPS))


def _write_precision(precision: tuple[Any, ...]) -> None:
    matmul, cudnn, newer = precision
    if matmul is not None:
        _C._set_float32_matmul_precision(matmul)
    if cudnn is not None:
        _C._set_cudnn_allow_tf32(cudnn)
    # A getter answers with the parent's value when its own is "none", so write only what inheriting misses.
    for place, value in zip(_PRECISIONS, newer):
        if _precision_of(*place) != value:
            _C._set_fp32_precision_setter(*place, value)


def _with_pair(setter: Callable[[bool, bool], None], flags: tuple[bool, bool]) -> None:
    setter(*flags)


_PRECISION = Slot(_read_precision, _write_precision)
_SETTERS = {f"_set_{name}": f"_get_{name}" for name in _PLAIN}
_SETTERS |= {f"_set_sdp_use_{kernel}": f"_get_{kernel}_sdp_enabled" for kernel in _ATTENTION_KERNELS}
_BY_SETTER = {
    setter: Slot(find(f"torch._C:{getter}"), find(f"torch._C:{setter}"))
    for setter, getter in _SETTERS.items()
}
_BY_SETTER |= {
    f"_set_{name}": _PRECISION
    for name in ("float32_matmul_precision", "fp32_precision_setter", "cublas_allow_tf32", "cudnn_allow_tf32")
}

_BY_SETTER |= {
    f"_set_{name}": Slot(find(f"torch._C:_get_{name}"), partial(_with_pair, find(f"torch._C:_set_{name}")))
    for name in (f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16"))
}
ON_USE = {f"torch._C:{setter}": [fixed(slot)] for setter, slot in _BY_SETTER.items()}
# The properties of torch.backends took hold of their setters when torch was imported.
_PROPERTIES = [
    (field, name)
    for module in (torch.backends.cudnn, torch.backends.mkldnn)
    for field in vars(type(module)).values()
    if (name := getattr(getattr(field, "setter", None), "__name__", None)) in _BY_SETTER
]


def install(patches: Patches) -> None:
    """After the setters have been patched."""
    for field, setter in _PROPERTIES:
        patches.set(field, "setter", getattr(_C, setter))


DECLARATIONS: list[Declaration] = [
    fixed(Slot(torch.get_default_dtype, torch.set_default_dtype)),
    switch("torch._C:_check_sparse_tensor_invariants", "torch._C:_set_check_sparse_tensor_invariants"),
    fixed(
        Slot(
            _C._get_deterministic_algorithms,
            lambda on: _C._set_deterministic_algorithms(
                on, warn_only=_C._get_deterministic_algorithms_warn_only()
            ),
        )
    ),
    fixed(
        Slot(
            _C._get_deterministic_algorithms_warn_only,
            lambda only: _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=only),
        )
    ),
    fixed(
        Slot(
            torch.is_anomaly_enabled,
            lambda on: torch.set_anomaly_enabled(on, torch.is_anomaly_check_nan_enabled()),
        )
    ),
    fixed(
        Slot(
            torch.is_anomaly_check_nan_enabled,
            lambda on: torch.set_anomaly_enabled(torch.is_anomaly_enabled(), on),
        )
    ),
]
