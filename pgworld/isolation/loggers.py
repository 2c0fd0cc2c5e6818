"""A logger's level and handlers become each rank's own once a rank changes them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.isolation.slots import Slot, attribute_slot
from pgworld.patching import Patches

_set_level = logging.Logger.setLevel


def _configure(original: Callable[..., None], logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
    state = current_state()
    # torch sets up its own loggers once, on first use, for everyone.
    if state and not state.isolation.imports.importing_for_all and not logger.name.startswith("torch"):
        state.isolation.claim(
            ("logger", id(logger)),
            lambda: (
                Slot(partial(getattr, logger, "level"), partial(_set_level, logger)),
                attribute_slot(logger, "handlers", list),
                attribute_slot(logger, "filters", list),
            ),
        )
    original(logger, *args, **kwargs)


def install(patches: Patches) -> None:
    for method in ("setLevel", "addHandler", "removeHandler", "addFilter"):
        patches.wrap(f"logging:Logger.{method}", _configure)
