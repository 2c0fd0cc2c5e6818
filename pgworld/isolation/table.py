"""Every piece of process-wide state that a rank owns. `docs/isolation.md` explains the kinds."""

import gc
import logging
import os
import sys
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pgworld.isolation import environment, generators, libraries, switches
from pgworld.isolation.slots import (
    Declaration,
    Slot,
    Spread,
    attribute_slot,
    contents,
    empty_dict,
    fixed,
    item_slot,
    private,
    private_contents_slot,
    setting,
    switch,
)
from pgworld.patching import find

_DTENSOR = "torch.distributed.tensor"
_CONTEXT_PARALLEL = f"{_DTENSOR}.experimental._context_parallel"
_MODULE_HOOKS = (
    "backward_pre_hooks",
    "backward_hooks",
    "forward_pre_hooks",
    "forward_hooks",
    "forward_hooks_always_called",
    "forward_hooks_with_kwargs",
    "buffer_registration_hooks",
    "module_registration_hooks",
    "parameter_registration_hooks",
)
_COMPILED_AUTOGRAD = (
    "compiled_autograd_enabled",
    "in_compiled_autograd_region",
    "depth",
    "active_disable_ctx",
)
_DEBUG_HOOKS = ("_DISPATCH_RECORD_HOOKS", "_DISPATCH_LOG_HOOKS", "_DISPATCH_PRE_LOG_HOOKS")
_set_umask = os.umask


def _set_warning_filters(filters: list[Any]) -> None:
    # Forgetting which warnings were shown at every hand-over would repeat them at every step.
    if filters != warnings.filters:
        find("warnings:_filters_mutated")()
    vars(warnings)["filters"] = filters


def _set_warning_recorder(recorder: Any) -> None:
    find("warnings:_filters_mutated")()
    vars(warnings)["_showwarnmsg_impl"] = recorder


def _context_parallel_rules() -> Slot:
    propagator = find(f"{_DTENSOR}:DTensor._op_dispatcher.sharding_propagator")
    tables = (propagator.op_strategy_funcs, propagator.op_to_schema_info)
    kinds = ("flash", "efficient", "cudnn")
    names = [f"_scaled_dot_product_{kind}_attention{step}" for kind in kinds for step in ("", "_backward")]
    places = [(table, getattr(torch.ops.aten, name).default) for table in tables for name in names]

    def write(rules: list[Any]) -> None:
        for (table, op), rule in zip(places, rules):
            if rule is None:
                table.pop(op, None)
            else:
                table[op] = rule

    return Slot(lambda: [table.get(op) for table, op in places], write)


def _read_umask() -> int:
    _set_umask(mask := _set_umask(0o077))
    return mask


TABLE: list[Declaration] = [
    # Python.
    *generators.DECLARATIONS,
    environment.DECLARATION,
    fixed(Slot(environment.working_directory, environment.change_directory)),
    fixed(Slot(gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable())),
    private("sys:path"),
    private("sys:argv"),
    fixed(item_slot(sys.modules, "__main__", start=None)),
    setting("sys:stdout"),
    setting("sys:stderr"),
    setting("sys:excepthook"),
    setting("builtins:print"),
    fixed(Slot(partial(getattr, warnings, "filters"), _set_warning_filters, list, Spread.RANKS)),
    fixed(replace(attribute_slot(warnings, "_showwarnmsg_impl"), write=_set_warning_recorder)),
    setting("warnings:showwarning"),
    fixed(replace(attribute_slot(logging.root.manager, "_disable"), write=logging.disable)),
    setting("multiprocessing.context:_default_context._actual_context"),
    # torch's switches.
    *switches.DECLARATIONS,
    setting("torch.utils._device:CURRENT_DEVICE"),
    setting("torch.cpu:_current_stream"),
    setting("torch.backends.mha:_is_fastpath_enabled"),
    setting("torch.__future__:_swap_module_params_on_conversion"),
    setting("torch.__future__:_overwrite_module_params_on_conversion"),
    contents("torch._tensor_str:PRINT_OPTS.__dict__"),
    private("torch._weights_only_unpickler:_marked_safe_globals_set"),
    # Modules, optimizers and autograd.
    *(contents(f"torch.nn.modules.module:_global_{name}") for name in _MODULE_HOOKS),
    setting("torch.nn.modules.module:_global_is_full_backward_hook"),
    contents("torch.optim.optimizer:_global_optimizer_pre_hooks"),
    contents("torch.optim.optimizer:_global_optimizer_post_hooks"),
    setting("torch.nn.utils.parametrize:_cache_enabled"),
    private("torch.nn.utils.parametrize:_cache", empty_dict, Spread.NOBODY),
    setting("torch.utils.checkpoint:_enable_checkpoint_early_stop"),
    setting("torch.utils.checkpoint:_checkpoint_debug_enabled"),
    setting("torch.autograd.forward_ad:_current_level"),
    setting("torch.autograd.graph:_allow_mutation_on_saved_tensors_enabled"),
    setting("torch.autograd.profiler:_is_profiler_enabled"),
    setting("torch._functorch.eager_transforms:JVP_NESTING"),
    # Dispatch modes, and what the tools built on them patch.
    setting("torch.utils._python_dispatch:_is_in_torch_dispatch_mode"),
    setting("torch.utils._python_dispatch:_is_in_non_infra_torch_dispatch_mode"),
    setting("torch.utils._python_dispatch:_is_in_any_mode_without_ignore_compile_internals"),
    setting("torch:UntypedStorage.resize_"),
    setting("torch.utils._debug_mode:_ACTIVE_DEBUG_MODE_COUNT", required=False),
    setting("torch.utils._debug_mode._mode:_ACTIVE_DEBUG_MODE_COUNT"),
    *(contents(f"torch.utils._debug_mode:{name}", required=False) for name in _DEBUG_HOOKS),
    *(contents(f"torch.utils._debug_mode._utils:{name}") for name in _DEBUG_HOOKS),
    # torch.distributed.
    contents("torch.distributed:_breakpoint_cache"),
    setting("torch.nn.parallel.distributed:DistributedDataParallel._active_ddp_module"),
    setting("torch.distributed._shard.api:_CURRENT_PROCESS_GROUP"),
    setting("torch.distributed._shard.sharded_tensor.api:_sharded_tensor_current_id"),
    private("torch.distributed._shard.sharded_tensor.api:_sharded_tensor_map", empty_dict, Spread.NOBODY),
    private("torch.distributed.checkpoint._async_process_executor:_CHECKPOINT_PROCESS", lambda _: None),
    setting("torch.distributed.fsdp._fsdp_extensions:_extensions"),
    setting("torch.distributed.fsdp._fully_shard._fully_shard:_enable_fsdp_module_new_init", required=False),
    private(f"{_DTENSOR}._api:DTensor._op_dispatcher._custom_op_handlers"),
    private(f"{_DTENSOR}._random:_rng_tracker", lambda _: None, Spread.NOBODY),
    setting(f"{_DTENSOR}._redistribute:_FORCE_MIN_COST_REDISTRIBUTION_PLAN"),
    setting(f"{_DTENSOR}._redistribute:_DISABLE_REDISTRIBUTE_TRANSFORM_OPTIMIZATION"),
    setting("torch.nn.functional:scaled_dot_product_attention"),
    private(f"{_CONTEXT_PARALLEL}._attention:_replaced_functions"),
    private(f"{_CONTEXT_PARALLEL}._attention:existing_custom_ops"),
    setting(f"{_CONTEXT_PARALLEL}._attention:_dispatch_mode"),
    contents(f"{_CONTEXT_PARALLEL}._attention:_cp_options.__dict__"),
    private(f"{_CONTEXT_PARALLEL}._sharding_rules:_cp_strategy_contexts"),
    private(f"{_CONTEXT_PARALLEL}._sharding_rules:_original_strategies"),
    Declaration(f"{_CONTEXT_PARALLEL}._sharding_rules", _context_parallel_rules),
    # torch.compile.
    setting("torch._dynamo.eval_frame:_stance"),
    setting("torch._dynamo.eval_frame:_in_optimized_module"),
    setting("torch._dynamo.utils:_error_on_graph_break"),
    setting("torch._dynamo.distributed:_COMPILE_PG"),
    setting("torch._dynamo.distributed:_GUARD_PG"),
    setting("torch._dynamo.distributed:_COMPILE_SYNC_PG", required=False),
    *(setting(f"torch._dynamo.compiled_autograd:{name}") for name in _COMPILED_AUTOGRAD),
    *libraries.DECLARATIONS,
]

_PLAN_CACHES = ("all_plans", "final_save_plan", "global_plan", "metadata", "save_plan")
_C10D = "torch._C._distributed_c10d"
_FX_TRACING = setting("torch.fx._symbolic_trace:_is_fx_tracing_flag", required=False)
_STEP_TRACKER = "torch.autograd.profiler:KinetoStepTracker"
_FSDP_PROFILER = "torch.distributed.fsdp._debug_utils:SimpleProfiler"
_AUTO_WRAP = "torch.distributed.fsdp.wrap:_ConfigAutoWrap"
_ESTIMATOR = "torch.distributed._tools.runtime_estimator:RuntimeEstimator"

# Every row makes every hand-over slower. These are swapped only once a rank has called the function.
ON_USE: dict[str, list[Declaration]] = {
    **switches.ON_USE,
    **libraries.ON_USE,
    "pgworld.isolation.compiling:CompileLock.__enter__": [
        private("torch._dynamo.pgo:_CODE_STATE", lambda _: None, Spread.NOBODY),
        private("torch._dynamo.pgo:_INIT_CODE_STATE", lambda _: None, Spread.NOBODY),
        private("torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER", lambda old: type(old)(), Spread.NOBODY),
        Declaration(
            "torch._dynamo.utils", lambda: private_contents_slot(find("torch._dynamo.utils:counters"))
        ),
        setting("torch._dynamo.convert_frame:initial_global_state"),
        setting("torch._dynamo.variables.torch_function:torch_function_mode_stack_state_mgr.stack"),
        setting("torch.compiler:_is_compiling_flag", required=False),
        setting("torch.compiler:_is_exporting_flag", required=False),
        setting("torch.fx.traceback:should_preserve_node_meta", required=False),
        private("torch.fx.traceback:current_meta", required=False),
        setting("torch.fx.graph_module:_forward_from_src"),
        _FX_TRACING,
    ],
    "torch.fx._symbolic_trace:Tracer.trace": [
        _FX_TRACING,
        setting("torch.fx._symbolic_trace:CURRENT_PATCHER"),
        setting("torch.nn:Module.__call__"),
        setting("torch.nn:Module.__getattr__"),
    ],
    "logging:setLogRecordFactory": [setting("logging:_logRecordFactory")],
    "os:umask": [fixed(Slot(_read_umask, _set_umask))],
    "sys:setrecursionlimit": [fixed(Slot(sys.getrecursionlimit, sys.setrecursionlimit))],
    "torch.distributed:set_debug_level": [switch(f"{_C10D}:get_debug_level", f"{_C10D}:set_debug_level")],
    "torch.hub:set_dir": [setting("torch.hub:_hub_dir")],
    "torch.multiprocessing:set_sharing_strategy": [setting("torch.multiprocessing:_sharing_strategy")],
    "torch.utils.checkpoint:DefaultDeviceType.set_device_type": [
        setting("torch.utils.checkpoint:DefaultDeviceType._default_device_type")
    ],
    "torch.distributed.checkpoint.default_planner:DefaultSavePlanner.__init__": [
        contents(f"torch.distributed.checkpoint.planner:SavePlanner._cached_{name}") for name in _PLAN_CACHES
    ],
    "torch.distributed.checkpoint.default_planner:DefaultLoadPlanner.__init__": [
        setting("torch.distributed.checkpoint._version:_derived_version")
    ],
    f"{_FSDP_PROFILER}.profile": [contents(f"{_FSDP_PROFILER}.{name}") for name in ("profiling", "results")],
    f"{_AUTO_WRAP}.__enter__": [
        setting(f"{_AUTO_WRAP}.{name}") for name in ("in_autowrap_context", "kwargs", "wrapper_cls")
    ],
    f"{_ESTIMATOR}.__enter__": [setting(f"{_ESTIMATOR}.fake_mode", required=False)],
    "torch.profiler.profiler:profile.__init__": [
        setting(f"{_STEP_TRACKER}._current_step"),
        contents(f"{_STEP_TRACKER}._step_dict"),
    ],
}
