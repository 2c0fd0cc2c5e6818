"""Compiled autograd is switched on for the whole process, by a function that cannot be asked its setting."""

import contextlib
from collections.abc import Callable
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.isolation.slots import Slot
from pgworld.patching import Patches, find

_SETTER = "torch._C._dynamo:compiled_autograd.set_autograd_compiler"
_set_compiler = find(_SETTER)
_asked: dict[str, Any] = {"setting": (None, False)}


def _write(setting: tuple[Any, bool]) -> None:
    _asked["setting"] = setting
    with contextlib.suppress(RuntimeError):  # torch refuses while a compiled backward is under way.
        _set_compiler(*setting)


_SLOT = Slot(lambda: _asked["setting"], _write)


def _set(original: Callable[..., Any], compiler: Any, dynamic: bool) -> Any:
    _asked["setting"] = before = original(compiler, dynamic)
    if state := current_state():
        state.isolation.claim_slot(_SLOT)
    _asked["setting"] = compiler, dynamic
    return before


def explain(error: BaseException) -> None:
    if isinstance(error, NotImplementedError) and "within another compiled autograd call" in str(error):
        error.add_note(
            "A process can run one compiled backward at a time, and another rank may be waiting for a "
            "collective inside its own. If so, use host='processes'."
        )


def install(patches: Patches) -> None:
    patches.wrap(_SETTER, _set)
