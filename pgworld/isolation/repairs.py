"""Puts DDP and FSDP models back in order after a run that ended in the middle of a step.

A failed job's processes would be restarted. A world's ranks live on, and so do their models.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pgworld.isolation.rank import RankState, current_state
from pgworld.patching import Patches, find

_DDP = "torch.nn.parallel.distributed"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_state"


def _remember(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if state := current_state():
        state.parallel_models[id(model)] = model


def install(patches: Patches) -> None:
    for module, method in (
        (_DDP, "DistributedDataParallel._ddp_init_helper"),
        (_FSDP1, "FullyShardedDataParallel.__init__"),
        (_FSDP2, "FSDPState.init"),
    ):
        patches.once_imported(module, partial(patches.wrap, f"{module}:{method}", _remember))


def plan(ranks: Sequence[RankState]) -> None:
    """Decide for all ranks together, since they must agree. Each carries it out before its next job."""
    is_ddp = torch.nn.parallel.DistributedDataParallel.__instancecheck__
    replicas = [model for rank in ranks for model in rank.parallel_models.values() if is_ddp(model)]
    stages: dict[str, list[bool]] = {}
    for model in replicas:
        stages.setdefault(model.process_group.group_name, []).append(model._has_rebuilt_buckets)
    broken = {model.process_group.group_name for model in replicas if _is_reducing(model)}
    broken |= {name for name, rebuilt in stages.items() if len(set(rebuilt)) > 1}
    for rank in ranks:
        for model in rank.parallel_models.values():
            if is_ddp(model):
                repair = partial(reset_ddp, rebuild=model.process_group.group_name in broken)
            else:
                repair = partial(reset_fsdp1 if isinstance(model, torch.nn.Module) else reset_fsdp2)
            rank.repairs.append((weakref.ref(model), repair))


def carry_out(rank: RankState) -> None:
    repairs, rank.repairs = rank.repairs, []
    for reference, repair in repairs:
        # A model whose groups were destroyed cannot be mended, and must not fail a run that does not use it.
        with contextlib.suppress(Exception):
            if (model := reference()) is not None:
                repair(model)


def _is_reducing(model: Any) -> bool:
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def reset_ddp(model: Any, rebuild: bool) -> None:
    model.require_forward_param_sync = True
    if not rebuild:
        return
    # The reducer cannot forget a half-finished backward, so it is replaced, as unpickling does.
    model._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    elif not model.find_unused_parameters:
        model.reducer.prepare_for_backward([])  # A forward from before the failure may still be finished.


def reset_fsdp1(root: Any) -> None:
    if not root._is_root:
        return
    common = sys.modules["torch.distributed.fsdp._common_utils"]
    in_backward, root._post_backward_callback_queued = root._post_backward_callback_queued, False
    root._exec_order_data.next_iter()
    for state in root._all_fsdp_states:
        state.training_state = common.TrainingState.IDLE
        if (handle := state._handle) is None:
            continue
        parameter = handle.flat_param
        if in_backward:
            parameter.grad = None
            vars(parameter).pop("_saved_grad_shard", None)
            for hook in vars(parameter).pop("_post_backward_hook_state", ())[-1:]:
                hook.remove()
        handle._training_state, handle._post_forward_index = common.HandleTrainingState.IDLE, None
        handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
        handle._needs_pre_forward_unshard = parameter._post_backward_called = False
        with torch.no_grad():
            handle._use_sharded_flat_param()
            if handle.uses_sharded_strategy:
                # Allocated storage is taken to mean that the parameters have been gathered.
                parameter._full_param_padded.untyped_storage().resize_(0)


def reset_fsdp2(state: Any) -> None:
    idle = find(f"{_FSDP2}:TrainingState.IDLE")
    groups = getattr(state, "_fsdp_param_groups", None) or filter(
        None, [getattr(state, "_fsdp_param_group", None)]
    )
    for group in groups:
        for parameter in group.fsdp_params:
            if group._training_state.name.endswith("BACKWARD") and hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter.to_sharded()
        group._sharded_state = type(group._sharded_state).SHARDED
        group._training_state, group._all_gather_result = idle, None
        group._post_forward_indices.clear()
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    if hasattr(state._comm_ctx, "post_forward_order"):
        state._comm_ctx.post_forward_order.clear()
        state._comm_ctx.all_gather_state = None
