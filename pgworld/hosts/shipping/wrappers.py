"""Lets a DDP or FSDP model leave its rank: its modules and parameters go, and what communicates stays."""

import collections
from typing import Any

import torch

from pgworld.hosts.shipping.tensors import by_attributes

_TIED_TO_THE_RANK = ("process_group", "reducer", "logger", "_join_config", "_comm_hooks", "_accum_grad_hooks")


def reduce(module: torch.nn.Module) -> Any:
    kind, attributes = type(module), vars(module)
    bases = [base.__name__ for base in kind.__mro__]
    if "DistributedDataParallel" in bases:
        return by_attributes(kind, {k: v for k, v in attributes.items() if k not in _TIED_TO_THE_RANK})
    own = {name: _users_hooks(hooks) for name, hooks in attributes.items() if _holds_hooks(name, hooks)}
    if "FSDPModule" not in bases and all(len(hooks) == len(attributes[name]) for name, hooks in own.items()):
        return NotImplemented
    # fully_shard puts its own class and FSDPModule in front of the user's.
    original = kind.__mro__[bases.index("FSDPModule") + 1] if "FSDPModule" in bases else kind
    return by_attributes(
        original, {k: v for k, v in attributes.items() if not k.startswith("__composable_api")} | own
    )


def _holds_hooks(name: str, value: Any) -> bool:
    return name.endswith("_hooks") and isinstance(value, dict)


def _users_hooks(hooks: dict[int, Any]) -> dict[int, Any]:
    modules = {
        key: str(getattr(getattr(hook, "__self__", hook), "__module__", "")) for key, hook in hooks.items()
    }
    return collections.OrderedDict(
        (key, hook) for key, hook in hooks.items() if not modules[key].startswith("torch.distributed.fsdp")
    )
