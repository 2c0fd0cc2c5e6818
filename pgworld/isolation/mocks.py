"""What a rank patches with `monkeypatch` or `unittest.mock` is patched for that rank alone.

Otherwise each rank would save another's patch as the original, and one would outlive the world.
"""

import contextlib
import copy
import logging
import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from pgworld.isolation.claims import own_attribute, own_item, own_slot
from pgworld.isolation.loggers import write_level
from pgworld.isolation.rank import current_state
from pgworld.isolation.slots import Slot, Spread, same
from pgworld.patching import Patches, find

__tracebackhide__ = True


def install(patches: Patches) -> None:
    for path, claim in _ROUTES.items():
        patches.wrap_once_imported(path, claim)


def _before(claim: Callable[..., None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if current_state() and not _called_by_torch():
        # Bad arguments are for the original to report.
        with contextlib.suppress(TypeError, ValueError, AttributeError, ImportError):
            claim(*args, **kwargs)
    return original(*args, **kwargs)


def _called_by_torch() -> bool:
    """Its compiler makes thousands of short patches, none of which spans a hand-over."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (module.partition(".")[0] for module in modules)
    return (
        next((name for name in packages if name not in ("pgworld", "unittest", "contextlib")), "") == "torch"
    )


def _own_state(patcher: Any) -> None:
    """A patcher remembers what to put back, and a decorator's or a fixture's is one object for all ranks."""
    state = vars(patcher)

    def write(values: dict[str, Any]) -> None:
        state.clear()
        state.update(values)

    def start(values: dict[str, Any]) -> dict[str, Any]:
        undo_lists = ("_setattr", "_setitem")
        return {name: list(value) if name in undo_lists else value for name, value in values.items()}

    own_slot(("state", id(state)), Slot(state.copy, write, start, Spread.NOBODY))


def _attribute(patcher: Any, target: Any, name: Any = None, *args: Any, **kwargs: Any) -> None:
    _own_state(patcher)
    if isinstance(target, str):
        path, _, name = target.rpartition(".")
        target = pkgutil.resolve_name(path)
    if isinstance(name, str):
        own_attribute(target, name)


def _item(patcher: Any, dic: Any, name: Any, *args: Any, **kwargs: Any) -> None:
    _own_state(patcher)
    own_item(dic, name)


def _state_only(patcher: Any, *args: Any, **kwargs: Any) -> None:
    _own_state(patcher)


def _mock_attribute(patcher: Any) -> None:
    _own_state(patcher)
    own_attribute(find("unittest.mock:_patch"), "_active_patches", copy.copy)
    own_attribute(patcher.getter(), patcher.attribute)


def _mock_dict(patcher: Any) -> None:
    _own_state(patcher)
    own_attribute(find("unittest.mock:_patch"), "_active_patches", copy.copy)
    mapping = pkgutil.resolve_name(patcher.in_dict) if isinstance(patcher.in_dict, str) else patcher.in_dict
    for key in [*patcher.values, *(mapping if patcher.clear and mapping is not sys.modules else ())]:
        own_item(mapping, key)


def _own_level(logger: logging.Logger) -> None:
    """A world does this itself for every logger but torch's."""
    write = partial(write_level, logger)
    logger.setLevel(logger.level)  # If the world is going to swap this logger, it must start now.
    own_slot(("level", id(logger)), Slot(partial(getattr, logger, "level"), write, same, Spread.NOBODY))


def _caplog_level(caplog: Any, level: Any, logger: str | None = None) -> None:
    _own_level(logging.getLogger(logger))


def _assert_logs(context: Any) -> None:
    logger = context.logger_name
    logger = logger if isinstance(logger, logging.Logger) else logging.getLogger(logger)
    _own_level(logger)
    own_attribute(logger, "handlers", list)
    own_attribute(logger, "propagate")


_CLAIMS: dict[str, Callable[..., None]] = {
    **{f"pytest:MonkeyPatch.{name}": _attribute for name in ("setattr", "delattr")},
    **{f"pytest:MonkeyPatch.{name}": _item for name in ("setitem", "delitem")},
    **{f"pytest:MonkeyPatch.{name}": _state_only for name in ("chdir", "syspath_prepend", "undo")},
    **{f"pytest:LogCaptureFixture.{name}": _caplog_level for name in ("set_level", "at_level")},
    "unittest.mock:_patch.__enter__": _mock_attribute,
    "unittest.mock:_patch_dict._patch_dict": _mock_dict,
    "unittest._log:_AssertLogsContext.__enter__": _assert_logs,
}
"""What changes shared state, and what must become the calling rank's own before it does."""
_ROUTES = {path: partial(_before, claim) for path, claim in _CLAIMS.items()}
