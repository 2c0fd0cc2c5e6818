"""How many threads a rank's operators use.

Each rank's thread gets an OpenMP team of its own, which slows small work down and speeds large work up.
The count changes rounding, so it is chosen from sizes and never from a clock.
"""

from collections.abc import Callable
from typing import Any

import torch

from pgworld.isolation import native
from pgworld.isolation.rank import RankState, current_state
from pgworld.patching import Patches

LARGE_BYTES = 1 << 20
_MOST_TEAM_THREADS = 2048


def widen(state: RankState) -> None:
    """The rank has met a large tensor: from now on it uses all cores, unless it chose a count itself."""
    isolation = state.isolation
    count = min(isolation.process_threads, max(_MOST_TEAM_THREADS // len(isolation.ranks), 1))
    if isolation.automatic_threads and state.intra_op_threads < count:
        state.intra_op_threads = count
        if not isolation.keeps_freed_memory:
            isolation.keeps_freed_memory = True
            isolation.at_close.append(native.keep_freed_memory())
        state.on_each_thread(lambda: state.apply_intra_op_threads() if torch.get_num_threads() == 1 else None)


def _on_parameter(original: Callable[..., None], module: Any, name: str, param: Any) -> None:
    original(module, name, param)
    if type(param) is torch.nn.Parameter and not torch.compiler.is_compiling():
        state = current_state()
        if state is not None and param.layout is torch.strided and param.nbytes >= LARGE_BYTES:
            widen(state)


def _set_interop_threads(original: Callable[[int], None], count: int) -> None:
    # torch allows this once in a process, and ranks make no use of that pool.
    if current_state() is None:
        original(count)


def install(patches: Patches) -> None:
    patches.wrap("torch.nn:Module.register_parameter", _on_parameter)
    patches.wrap("torch:set_num_interop_threads", _set_interop_threads)
