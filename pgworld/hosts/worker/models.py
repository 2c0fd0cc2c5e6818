"""Finds the DDP and FSDP models that a failed run may have left in the middle of a step, and repairs them."""

import gc
from collections.abc import Iterable
from typing import Any

from pgworld.isolation import repairs

Stage = repairs.Stage
_MODELS = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPState")


def _find() -> list[Any]:
    """Searching after a failure costs a run that succeeds nothing."""
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if any(base.__name__ in _MODELS and base.__module__.startswith("torch.") for base in kind.__mro__)
    }
    return [model for model in objects if type(model) in kinds]


def stages() -> list[Stage]:
    built = (model for model in _find() if hasattr(model, "_has_rebuilt_buckets"))
    return list(filter(None, map(repairs.stage_of, built)))


def repair(everyones: Iterable[Stage]) -> None:
    repairs.repair(_find(), repairs.broken_groups(everyones))
