"""Signal handlers and exit functions, which a program may set because it takes itself for a process."""

import functools
import signal
import sys
from collections.abc import Callable
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.patching import Patches
from pgworld.source import Origin, origin_of


def _get_handler(original: Callable[[int], Any], number: int) -> Any:
    state = current_state()
    return state.signal_handlers.get(number, original(number)) if state else original(number)


def _set_handler(original: Callable[[int, Any], Any], number: int, handler: Any) -> Any:
    """Python refuses this off the main thread. The rank's handler is remembered, but never called."""
    state = current_state()
    if state is None:
        return original(number, handler)
    before = signal.getsignal(number)
    state.signal_handlers[number] = handler
    return before


def _at_exit(original: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = current_state()
    # A library's exit functions tidy up what all ranks share, so they wait for the process.
    if state is None or origin_of(sys._getframe(2).f_code.co_filename) != Origin.USER:
        return original(function, *args, **kwargs)
    state.exit_functions.append(functools.partial(function, *args, **kwargs))
    return function


def _not_at_exit(original: Callable[[Any], None], function: Any) -> None:
    original(function)
    if state := current_state():
        state.exit_functions = [f for f in state.exit_functions if getattr(f, "func", None) != function]


def install(patches: Patches) -> None:
    patches.wrap("signal:signal", _set_handler)
    patches.wrap("signal:getsignal", _get_handler)
    patches.wrap("atexit:register", _at_exit)
    patches.wrap("atexit:unregister", _not_at_exit)
