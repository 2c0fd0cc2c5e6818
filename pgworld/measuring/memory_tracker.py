"""`track_memory`: torch's MemTracker, with a history.

MemTracker finds the storages and their sizes. What each is for is settled at the end, so that a gradient or
FSDP's gathered parameter counts as one from the moment it was allocated, before any hook could name it.
"""

import collections
import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed._tools.mem_tracker import MemTracker, _MemRefType
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from pgworld.errors import UsageError
from pgworld.trace import memory as kinds
from pgworld.trace.memory import Memory

MOST_POINTS = 2000
_MESSAGES = ("send", "recv")


@contextlib.contextmanager
def track_memory(*existing: Any, labels: Mapping[str, Any] | None = None) -> Iterator[Memory]:
    """Follow the tensors that the block makes, and the `existing` modules, optimizers and tensors.

    `labels` gives names of your own to tensors that exist already; `Memory.label` names later ones.
    """
    tracker = _Tracker()
    for thing in tree_leaves(existing):
        tracker.adopt(thing)
    for name, tensors in (labels or {}).items():
        tracker.label(str(name), tensors)
    memory = Memory(dist.get_rank() if dist.is_initialized() else 0, _tracker=tracker)
    try:
        with tracker:
            yield memory
    finally:
        memory._tracker = None
        tracker.fill(memory)


class _ForwardHooks:
    """Stands in for torch's ModTracker, whose backward hooks break `autograd.grad`, and so pipelines."""

    @property
    def is_bw(self) -> bool:
        return torch._C._current_graph_task_id() != -1

    def register_user_hooks(self, before: Any, after: Any, *backward: Any) -> None:
        self._handles = [
            register_module_forward_pre_hook(before),
            register_module_forward_hook(after, always_call=True),
        ]

    def clear_user_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> None: ...

    def __exit__(self, *error: Any) -> None: ...


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided


def _is_planning() -> bool:
    """DTensor tries each new operator on fake tensors of the whole shape, which take no memory."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("_sharding_prop.py"):
        frame = frame.f_back
    return frame is not None


class _Tracker(MemTracker):
    """The module hooks are replaced: torch's refuse a second step and frozen parameters."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker = _ForwardHooks()
        self.operators = 0
        self._changes: list[tuple[int, Any, int]] | None = []
        """How many operators had run, a storage, and the bytes that it grew by."""
        self._guessed: dict[Any, str] = {}
        self._labelled: dict[Any, str] = {}
        self._modules: dict[int, torch.nn.Module] = {}
        self._hooks: dict[int, Any] = {}
        self._recomputing = 0

    def adopt(self, thing: Any) -> None:
        if isinstance(thing, torch.nn.Module):
            self._modules[id(thing)] = thing
            for module in thing.modules():
                self._name_state(module)
        elif isinstance(thing, torch.optim.Optimizer):
            self._name_optimized(thing)
            # ZeroRedundancyOptimizer keeps its state in the optimizer that it wraps.
            self.track_external(thing, getattr(thing, "optim", None))
        elif isinstance(thing, torch.nn.Parameter):
            self._name_parameter(thing)
        elif isinstance(thing, torch.Tensor):
            self.track_external(thing)
        elif thing is not None:
            raise UsageError(
                f"track_memory takes modules, optimizers and tensors, not {type(thing).__name__}"
            )

    def label(self, name: str, tensors: Any) -> None:
        for leaf in tree_leaves(tensors):
            if not isinstance(leaf, torch.Tensor | torch.nn.Module):
                raise UsageError(f"only tensors and modules can be labelled, not {type(leaf).__name__}")
            for tensor in [leaf] if isinstance(leaf, torch.Tensor) else [*leaf.parameters(), *leaf.buffers()]:
                storages = self._update_and_maybe_create_winfos(tensor, _MemRefType.OTH)
                self._labelled |= dict.fromkeys(storages, name)

    def _name_parameter(self, parameter: Any) -> None:
        self._update_and_maybe_create_winfos(parameter, _MemRefType.PARAM)
        # Not `requires_grad`: a hand-made ZeRO gives its optimizer detached shards, and sets their `grad`.
        if parameter.is_leaf:
            self._name_gradient(parameter)

    def _name_gradient(self, parameter: Any) -> None:
        if parameter.grad is not None:
            self._update_and_maybe_create_winfos(parameter.grad, _MemRefType.GRAD)

    def _name_state(self, module: torch.nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            self._name_parameter(parameter)
        for buffer in module.buffers(recurse=False):
            self._update_and_maybe_create_winfos(buffer, _MemRefType.BUFFER)

    def _name_optimized(self, optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                self._name_parameter(parameter)

    # What MemTracker calls.

    def _pre_fw_hook(self, module: Any, inputs: Any) -> None:
        self._modules[id(module)] = module
        self._name_state(module)
        self._recomputing += self._mod_tracker.is_bw
        self._in_ac = self._recomputing > 0

    def _post_fw_hook(self, module: Any, inputs: Any, outputs: Any) -> None:
        self._name_state(module)  # FSDP has put the gathered parameters in place by now.
        for parameter in module.parameters(recurse=False):
            if parameter.is_leaf and parameter.requires_grad and id(parameter) not in self._hooks:
                self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._name_gradient)
        self._recomputing -= self._mod_tracker.is_bw
        self._in_ac = self._recomputing > 0

    def _update_peak_stats(self, peak_state: Any) -> None:
        self.operators += 1

    def _update_and_maybe_create_winfos(self, t: Any, reftype: Any, update_existing: bool = False) -> Any:
        storages = super()._update_and_maybe_create_winfos(t, reftype, update_existing)
        self._guessed |= dict.fromkeys(storages, kinds.TORCHS_KINDS.get(reftype.name, kinds.OTHER))
        return storages

    def _update_snap(
        self, u_type: Any, winfo: Any, old_mem_consumed: Any = None, old_reftype: Any = None
    ) -> None:
        if self._changes is not None and u_type.name != "REF":
            size = winfo.mem_consumed
            change = -size if u_type.name == "DEL" else size - (old_mem_consumed or 0)
            self._changes.append((self.operators + (self._depth > 0), winfo, change))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_planning():
            return func(*args, **kwargs or {})
        # A view of a tensor from before the block, such as a slice of the data set, is no activation.
        if func.is_view and _is_plain(args[0]) and args[0].untyped_storage() not in self._WINFO:
            self._update_and_maybe_create_winfos(args[0], _MemRefType.OTH)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.namespace == "c10d" and not func.__name__.startswith(_MESSAGES):
            for tensor in tree_leaves(args):
                if _is_plain(tensor):
                    storage, _ = self._WINFO.get(tensor.untyped_storage(), (None, None))
                    self._guessed.setdefault(storage, kinds.COMMUNICATION)
        return result

    def __enter__(self) -> "_Tracker":
        self._hooks[0] = register_optimizer_step_pre_hook(self._name_optimized)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for hook in self._hooks.values():
            hook.remove()
        for module in self._modules.values():
            for parameter in module.parameters():
                self._name_parameter(parameter)
        self._modules.clear()

    # The result.

    def _kind_of(self, storage: Any) -> str:
        made_in_forward = storage.reftype is _MemRefType.ACT
        guess = self._guessed.get(storage, kinds.ACTIVATIONS if made_in_forward else kinds.TEMPORARY)
        return self._labelled.get(storage, guess)

    def fill(self, memory: Memory) -> None:
        changes, self._changes = self._changes or [], None
        # The last point is after the last operator's leftovers have been freed.
        points = self.operators + 2
        steps: dict[str, Any] = collections.defaultdict(lambda: np.zeros(points, np.int64))
        for moment, storage, change in changes:
            steps[self._kind_of(storage)][moment] += change
        course = {name: np.cumsum(step) for name, step in steps.items()}
        total = sum(course.values(), np.zeros(points, np.int64))
        width = -(-points // MOST_POINTS)
        kept = [start + int(total[start : start + width].argmax()) for start in range(0, points, width)]
        memory.operators = kept
        memory.course = {name: sizes[kept].tolist() for name, sizes in course.items()}
        for result, moment in ((memory.peak, int(total.argmax())), (memory.final, -1)):
            result |= {name: int(sizes[moment]) for name, sizes in course.items() if sizes[moment]}
