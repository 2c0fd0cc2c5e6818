"""Forward-mode AD has one level for the whole process. Ranks that are in it at the same time share it."""

from collections.abc import Callable

from pgworld.isolation.rank import RankState, current_state
from pgworld.patching import Patches, find

_inside: set[RankState] = set()


def _enter(original: Callable[[], int]) -> int:
    state = current_state()
    level = 0 if state is not None and _inside and state not in _inside else original()
    if state is not None:
        _inside.add(state)
    return level


def _exit(original: Callable[..., None], level: int) -> None:
    if state := current_state():
        _inside.discard(state)
    if not _inside:
        original(level=level)


def install(patches: Patches) -> None:
    for name, replacement in (("_enter_dual_level", _enter), ("_exit_dual_level", _exit)):
        patches.wrap(f"torch._C:{name}", replacement)
        if hasattr(find("torch._functorch.predispatch:"), f"{name}_impl"):  # From torch 2.13.
            patches.wrap(f"torch._functorch.predispatch:{name}_impl", replacement)
    patches.on_undo(_inside.clear)
