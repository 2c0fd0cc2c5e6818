"""Inside a rank: makes an attribute or an item each rank's own, from now until the world closes."""

import contextlib
import inspect
import os
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.isolation.slots import ABSENT, Slot, Spread, attribute_slot, item_slot, same
from pgworld.scheduler import holding_turn


def own_slot(key: Hashable, slot: Slot) -> None:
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
        own_slot(key, attribute_slot(holder, name, start, spread=Spread.NOBODY))
    elif inspect.isdatadescriptor(declared) or not hasattr(holder, "__dict__"):
        _restore_afterwards(holder, name)
    else:
        if name not in vars(holder) and declared is None:
            _restore_afterwards(holder, name)
        own_slot(key, item_slot(vars(holder), name, start))


def _restore_afterwards(holder: Any, name: str) -> None:
    """For state behind a property or `__getattr__`, which may not be safe to touch at a hand-over."""
    before = getattr(holder, name, ABSENT)

    def restore() -> None:
        if before is not ABSENT and getattr(holder, name, ABSENT) is not before:
            with contextlib.suppress(AttributeError):
                setattr(holder, name, before)

    if state := current_state():
        state.isolation.at_close.append(restore)


def own_item(mapping: Any, key: Any, start: Callable[[Any], Any] = same) -> None:
    if isinstance(mapping, MutableMapping) and mapping is not os.environ:
        own_slot(("item", id(mapping), key), item_slot(mapping, key, start))  # type: ignore[arg-type]
