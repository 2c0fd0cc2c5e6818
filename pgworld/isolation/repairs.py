"""Puts DDP and FSDP models back in order after a run that ended in the middle of a step.

A failed job's processes would be restarted. A world's ranks live on, and so do their models.
"""

import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pgworld.isolation.rank import current_state
from pgworld.patching import Patches, find

Stage = tuple[str, bool]
"""A DDP model's group, and whether its reducer may be out of step with its peers'."""
_DDP = "torch.nn.parallel.distributed"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_state"


def _remember(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if state := current_state():
        state.isolation.parallel_models[state.rank][id(model)] = model


def install(patches: Patches) -> None:
    for module, method in (
        (_DDP, "DistributedDataParallel._ddp_init_helper"),
        (_FSDP1, "FullyShardedDataParallel.__init__"),
        (_FSDP2, "FSDPState.init"),
    ):
        patches.wrap_once_imported(f"{module}:{method}", _remember)


def stage_of(model: Any) -> Stage | None:
    """None unless the model is DDP's."""
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return None
    # Until the buckets are rebuilt, only the ranks that began a backward would go on to rebuild them.
    will_rebuild = not model._has_rebuilt_buckets and (model.static_graph or not model.find_unused_parameters)
    return model.process_group.group_name, _is_reducing(model) or will_rebuild


def broken_groups(stages: Iterable[Stage | None]) -> set[str]:
    """Judged from all ranks' models together, since ranks must agree on which reducers to replace."""
    return {group for group, broken in filter(None, stages) if broken}


def repair(models: Iterable[Any], broken: set[str]) -> None:
    for model in models:
        try:
            if isinstance(model, torch.nn.parallel.DistributedDataParallel):
                _reset_ddp(model, rebuild=model.process_group.group_name in broken)
            else:
                (_reset_fsdp1 if isinstance(model, torch.nn.Module) else _reset_fsdp2)(model)
        except Exception as error:  # The next run may not even use this model.
            warnings.warn(
                f"pgworld could not reset a {type(model).__name__} after the failed run: {error!r}",
                stacklevel=1,
            )


def _is_reducing(model: Any) -> bool:
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def _reset_ddp(model: Any, rebuild: bool) -> None:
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


def _reset_fsdp1(root: Any) -> None:
    if not root._is_root:
        return
    states = getattr(root, "_all_fsdp_states", None)
    if not states or any(state._exec_order_data is not root._exec_order_data for state in states):
        # The first forward was still setting up. The next one starts that again.
        for state in type(root).fsdp_modules(root):
            state._is_root = None
        return
    common = sys.modules["torch.distributed.fsdp._common_utils"]
    in_backward = vars(root).get("_post_backward_callback_queued")
    root._post_backward_callback_queued = False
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


def _reset_fsdp2(state: Any) -> None:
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
