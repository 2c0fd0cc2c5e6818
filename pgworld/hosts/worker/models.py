"""Finds the DDP and FSDP models that a failed run may have left in the middle of a step, and repairs them."""

import contextlib
import gc
from collections.abc import Iterable
from typing import Any

from pgworld.isolation import repairs

Stage = tuple[str, bool, bool]
"""A DDP model's group, whether it has rebuilt its buckets, and whether it is still reducing."""
_DDP, _FSDP1, _FSDP2 = "DistributedDataParallel", "FullyShardedDataParallel", "FSDPState"


def _find() -> list[tuple[str, Any]]:
    """Searching after a failure costs a run that succeeds nothing."""
    objects = gc.get_objects()
    kinds = {
        kind: base.__name__
        for kind in set(map(type, objects))
        for base in kind.__mro__
        if base.__name__ in (_DDP, _FSDP1, _FSDP2) and base.__module__.startswith("torch.")
    }
    return [(kinds[type(model)], model) for model in objects if type(model) in kinds]


def stages() -> list[Stage]:
    return [
        (model.process_group.group_name, model._has_rebuilt_buckets, repairs._is_reducing(model))
        for kind, model in _find()
        if kind == _DDP and hasattr(model, "_has_rebuilt_buckets")
    ]


def repair(everyones: Iterable[Stage]) -> None:
    # Until the buckets are rebuilt, only the ranks that began a backward would go on to rebuild them.
    broken = {group for group, rebuilt, reducing in everyones if reducing or not rebuilt}
    for kind, model in _find():
        # A model whose groups were destroyed cannot be mended, and must not fail a run that does not use it.
        with contextlib.suppress(Exception):
            if kind == _DDP:
                repairs.reset_ddp(model, rebuild=model.process_group.group_name in broken)
            else:
                (repairs.reset_fsdp1 if kind == _FSDP1 else repairs.reset_fsdp2)(model)
