"""The settings of a logger or a shared handler become each rank's own once a rank changes them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from pgworld.isolation.rank import RankState, current_state
from pgworld.isolation.slots import Slot, Spread, attribute_slot, entry_slot, private_contents_slot
from pgworld.patching import Patches, find

_OF_LOGGERS, _OF_HANDLERS = ("disabled", "propagate"), ("formatter", "level")
_MAKER = "_pgworld_maker"


def _acting_rank() -> RankState | None:
    state = current_state()
    return state if state and not state.isolation.imports.importing_for_all else None


def _configure(original: Callable[..., None], logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    # torch sets up its own loggers once, on first use, for everyone.
    if (state := _acting_rank()) and not logger.name.startswith("torch"):
        state.isolation.claim(
            ("logger", id(logger)),
            lambda: (
                Slot(partial(getattr, logger, "level"), partial(write_level, logger)),
                attribute_slot(logger, "handlers", list),
                attribute_slot(logger, "filters", list),
            ),
        )
    original(logger, *args, **kwargs)


def write_level(logger: logging.Logger, level: int) -> None:
    if logger.level != level:
        logger.level = level
        find("logging:Logger.manager._clear_cache")()


def _assign(holder: logging.Filterer, name: str, value: Any) -> None:
    """For loggers and handlers. `logging.config` disables loggers this way."""
    own, names = vars(holder), _OF_HANDLERS if isinstance(holder, logging.Handler) else _OF_LOGGERS
    changes = name in names and own.get(name, value) is not value
    if changes and (state := _acting_rank()) and own.get(_MAKER) != state.token:
        state.isolation.claim((name, id(holder)), lambda: [entry_slot(holder, name, None, Spread.EVERYONE)])
    object.__setattr__(holder, name, value)


# Each rank has its own list of handlers, since `shutdown` and `dictConfig` close all that are on it.
_HANDLERS = private_contents_slot(find("logging:_handlerList"))


def _before_closing_all(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if state := _acting_rank():
        state.isolation.claim_slot(_HANDLERS)
    original(*args, **kwargs)


def _make_handler(original: Callable[..., None], handler: logging.Handler, *args: Any, **kwargs: Any) -> None:
    if state := _acting_rank():
        vars(handler)[_MAKER] = state.token
        state.isolation.claim_slot(_HANDLERS)
        if logging.shutdown not in state.exit_functions:
            state.exit_functions.insert(0, logging.shutdown)
    original(handler, *args, **kwargs)


def install(patches: Patches) -> None:
    for method in ("setLevel", "addHandler", "removeHandler", "addFilter"):
        patches.wrap(f"logging:Logger.{method}", _configure)
    patches.set(logging.Filterer, "__setattr__", _assign)
    patches.wrap("logging:Handler.__init__", _make_handler)
    patches.wrap("logging:shutdown", _before_closing_all)
    patches.wrap_once_imported("logging.config:_clearExistingHandlers", _before_closing_all)
