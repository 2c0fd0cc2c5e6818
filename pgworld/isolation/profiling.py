"""Lets several ranks profile at once.

Before torch 2.16, two Kineto sessions at a time crash the process. So the first rank to profile gets Kineto,
and the others get torch's older profiler, which keeps its state by thread.
"""

from collections.abc import Callable
from typing import Any

import torch

from pgworld.errors import UnsupportedError
from pgworld.isolation.rank import current_state
from pgworld.patching import Patches, find

_PROFILE = "torch.autograd.profiler:profile"
_kineto_user: list[Any] = []


def _prepare(original: Callable[[Any], None], profile: Any) -> None:
    state = current_state()
    profile.pgworld_older = state is not None and any(user is not state for user, _ in _kineto_user)
    if not profile.pgworld_older:
        original(profile)
        _kineto_user[:] = [(state, profile)]
    elif profile.use_device not in (None, "cpu") or profile.with_stack:
        raise UnsupportedError(
            "only one rank at a time can profile a GPU or record stacks, because torch's profiler is one per "
            "process. Profile under `if dist.get_rank() == 0:`, or use host='processes'."
        )
    profile.entered = True


def _start(original: Callable[[Any], None], profile: Any) -> None:
    if not getattr(profile, "pgworld_older", False):
        return original(profile)
    kinds = find("torch._C._profiler:")
    flags = (profile.record_shapes, profile.profile_memory, False, profile.with_flops, profile.with_modules)
    config = kinds.ProfilerConfig(kinds.ProfilerState.CPU, *flags, kinds._ExperimentalConfig())
    find("torch.autograd.profiler:_run_on_profiler_start")()
    return find("torch.autograd:_enable_profiler_legacy")(config)


def _stop(original: Callable[..., Any], profile: Any, *error: Any) -> Any:
    if not getattr(profile, "pgworld_older", False):
        _kineto_user[:] = [entry for entry in _kineto_user if entry[1] is not profile]
        return original(profile, *error)
    records = find("torch.autograd:_disable_profiler_legacy")()
    find("torch.autograd.profiler:_run_on_profiler_stop")()
    events = torch.autograd.profiler_util.EventList(
        find("torch.autograd.profiler_legacy:_parse_legacy_records")(records),
        profile_memory=profile.profile_memory,
        with_flops=profile.with_flops,
    )
    events._build_tree()
    if profile.acc_events and profile._function_events:
        events[:0] = profile._function_events
    profile._function_events, profile._needs_processing = events, False
    return False


def _export(original: Callable[..., None], profile: Any, path: str, *args: Any, **kwargs: Any) -> None:
    if getattr(profile, "pgworld_older", False):
        return profile.function_events.export_chrome_trace(path)
    return original(profile, path, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(f"{_PROFILE}._prepare_trace", _prepare)
    patches.wrap(f"{_PROFILE}._start_trace", _start)
    patches.wrap(f"{_PROFILE}.__exit__", _stop)
    patches.wrap(f"{_PROFILE}.export_chrome_trace", _export)
    patches.on_undo(_kineto_user.clear)
