"""What a rank patches with `monkeypatch` or `unittest.mock` is patched for that rank alone.

Otherwise each rank would save another's patch as the original, and one would outlive the world.
"""

import contextlib
import copy
import inspect
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Hashable, MutableMapping
from functools import partial
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.isolation.slots import ABSENT, Slot, Spread, attribute_slot, item_slot, same
from pgworld.patching import Patches, find
from pgworld.scheduler import holding_turn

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


def _own(key: Hashable, slot: Slot) -> None:
    """Start swapping a place. It may be swapped already, so each party is asked for its present value."""
    state = current_state()
    assert state is not None
    swapper = state.isolation.swapper

    def add() -> tuple[()]:
        values, running = {}, swapper.installed
        for party in (swapper.process, *swapper.ranks):
            swapper.install(party)
            values[party] = slot.read()
        swapper.install(running)
        swapper.add(slot)
        for party, value in values.items():
            swapper.put(slot, party, value if party is swapper.process else (slot.start or same)(value))
        return ()

    with holding_turn():
        state.isolation.claim(key, add)


def own_attribute(holder: Any, name: str, start: Callable[[Any], Any] = same) -> None:
    declared = inspect.getattr_static(type(holder), name, None)
    key = ("attribute", id(holder), name)
    if isinstance(holder, type) or inspect.ismemberdescriptor(declared):
        _own(key, attribute_slot(holder, name, start, spread=Spread.NOBODY))
    elif inspect.isdatadescriptor(declared) or not hasattr(holder, "__dict__"):
        _restore_afterwards(holder, name)
    else:
        if name not in vars(holder) and declared is None:
            _restore_afterwards(holder, name)
        _own(key, item_slot(vars(holder), name, start))


def _restore_afterwards(holder: Any, name: str) -> None:
    """For state behind a property or `__getattr__`, which may not be safe to touch at a hand-over."""
    before = getattr(holder, name, ABSENT)

    def restore() -> None:
        if before is not ABSENT and getattr(holder, name, ABSENT) is not before:
            with contextlib.suppress(AttributeError):
                setattr(holder, name, before)

    if state := current_state():
        state.isolation.at_close.append(restore)


def _own_item(mapping: Any, key: Any) -> None:
    if isinstance(mapping, MutableMapping) and mapping is not os.environ:
        _own(("item", id(mapping), key), item_slot(mapping, key))  # type: ignore[arg-type]


def _own_state(patcher: Any) -> None:
    """A patcher remembers what to put back, and a decorator's or a fixture's is one object for all ranks."""
    state = vars(patcher)

    def write(values: dict[str, Any]) -> None:
        state.clear()
        state.update(values)

    def start(values: dict[str, Any]) -> dict[str, Any]:
        undo_lists = ("_setattr", "_setitem")
        return {name: list(value) if name in undo_lists else value for name, value in values.items()}

    _own(("state", id(state)), Slot(state.copy, write, start, Spread.NOBODY))


def _attribute(patcher: Any, target: Any, name: Any = None, *args: Any, **kwargs: Any) -> None:
    _own_state(patcher)
    if isinstance(target, str):
        path, _, name = target.rpartition(".")
        target = pkgutil.resolve_name(path)
    if isinstance(name, str):
        own_attribute(target, name)


def _item(patcher: Any, dic: Any, name: Any, *args: Any, **kwargs: Any) -> None:
    _own_state(patcher)
    _own_item(dic, name)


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
        _own_item(mapping, key)


def _own_level(logger: logging.Logger) -> None:
    """A world does this itself for every logger but torch's."""

    def write(level: int) -> None:
        if logger.level != level:
            logger.level = level
            find("logging:Logger.manager._clear_cache")()

    logger.setLevel(logger.level)  # If the world is going to swap this logger, it must start now.
    _own(("level", id(logger)), Slot(partial(getattr, logger, "level"), write, same, Spread.NOBODY))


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
