"""The parts of `ProcessGroup` and c10d that reach for a backend without going through an operator."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.rpc

from pgworld.collectives import work
from pgworld.collectives.groups import members
from pgworld.errors import UnsupportedError
from pgworld.patching import Patches, find
from pgworld.scheduler import current

_C10D = "torch.distributed.distributed_c10d"


def _sequence_number(original: Callable[[Any], int], group: Any) -> int:
    member = members.get(group)
    return member.collectives - member.counted_from if member else original(group)


def _start_coalescing(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if member := members.get(group):
        member.coalescing = []
    else:
        original(group, *args, **kwargs)


def _end_coalescing(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    member = members.get(group)
    if member is None:
        return original(group, *args, **kwargs)
    handles, member.coalescing = member.coalescing or [], None
    return work.combine(handles)


def _ignored(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    if group not in members:
        original(group, *args, **kwargs)


def _get_backend(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Before torch 2.16, `monitored_barrier` refuses every backend that is not named gloo."""
    name = original(*args, **kwargs)
    return dist.Backend.GLOO if current() and sys._getframe(2).f_code.co_name == "monitored_barrier" else name


def _default_timeout(original: Callable[[str], Any], backend: str) -> Any:
    return original(dist.Backend.GLOO if current() else backend)


def _describe_failure(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """On any error of a backend named nccl, torch logs NCCL's version, which fails where it is absent."""
    return {} if current() else original(*args, **kwargs)


def _name(original: Callable[[Any], str], group: Any) -> str:
    member = members.get(group)
    return member.endpoint.owner.torch_world.pg_map[group][0] if member else original(group)


def _on_cpu(group: Any) -> bool:
    member = members.get(group)
    return member is not None and member.endpoint.exchange.options.device == "cpu"


def _name_for_torch(original: Callable[[Any], str], group: Any) -> str:
    """torch takes any backend but gloo to mean that tensors belong on a GPU."""
    return "gloo" if _on_cpu(group) else _name(original, group)


def _preferred_device(original: Callable[[Any], torch.device], tensor: Any) -> torch.device:
    return torch.device("cpu") if _on_cpu(tensor._process_group) else original(tensor)


def _register_builtin_hook(original: Callable[..., None], model: Any, comm_hook_type: Any) -> None:
    """The hooks in C++ need a kind of future that Python cannot make. torch has the same ones in Python."""
    if model.process_group not in members:
        return original(model, comm_hook_type)
    name = f"{comm_hook_type.name.lower()}_hook"
    hook = find(f"torch.distributed.algorithms.ddp_comm_hooks.default_hooks:{name}")
    return model.register_comm_hook(model.process_group, hook)


def _refuse_rpc(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if current():
        raise UnsupportedError("torch.distributed.rpc has one agent in a process; use host='processes'")
    original(*args, **kwargs)


def install(patches: Patches) -> None:
    group = "torch.distributed:ProcessGroup"
    patches.wrap(f"{group}._get_sequence_number_for_group", _sequence_number)
    patches.wrap(f"{group}._start_coalescing", _start_coalescing)
    patches.wrap(f"{group}._end_coalescing", _end_coalescing)
    for name in ("set_timeout", "_set_sequence_number_for_group"):
        if hasattr(find(group), name):
            patches.wrap(f"{group}.{name}", _ignored)
    patches.wrap(f"{group}.name", _name)
    patches.wrap(f"{group}._get_backend_name", _name_for_torch)
    patches.wrap(
        "torch.nn.parallel:DistributedDataParallel._register_builtin_comm_hook", _register_builtin_hook
    )
    sharded = "torch.distributed._shard.sharded_tensor.api"
    patches.wrap_once_imported(f"{sharded}:ShardedTensor._get_preferred_device", _preferred_device)
    if torch.distributed.rpc.is_available():
        patches.wrap("torch.distributed.rpc:init_rpc", _refuse_rpc)
    patches.wrap(f"{_C10D}:get_backend", _get_backend)
    patches.wrap(f"{_C10D}:_get_default_timeout", _default_timeout)
    patches.wrap("torch.distributed.c10d_logger:_get_msg_dict", _describe_failure)
