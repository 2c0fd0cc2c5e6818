"""The kinds of process-wide state, and how one piece of each is read and written."""

import contextlib
import copy
import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import setitem
from types import ModuleType
from typing import Any

from pgworld.errors import UnsupportedError
from pgworld.patching import find, find_holder


class _Absent(enum.Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT


class Spread(enum.Enum):
    """Who sees a change that the caller makes between runs, or that a shared module makes on import."""

    EVERYONE = enum.auto()
    RANKS = enum.auto()
    NOBODY = enum.auto()


@dataclass(frozen=True, eq=False)
class Slot:
    """One piece of state.

    With `start`, every hand-over writes it, and a rank begins with `start(the process's value)`.
    Without, it is written only when the two ranks' values compare unequal, which is cheaper.
    """

    read: Callable[[], Any]
    write: Callable[[Any], object]
    start: Callable[[Any], Any] | None = None
    spread: Spread = Spread.EVERYONE
    container: Any = None
    """Set when the state is this object's contents."""
    is_generator: bool = False
    """The state is a random generator's, which work done for all ranks must leave as it was."""
    entry: tuple[dict[Any, Any], Any] | None = None
    """Set when the state is one entry of a dict, which can be read without a call."""


@dataclass(eq=False)
class Declaration:
    """A slot that can be made once `module` is imported. Unless `required`, some releases lack it."""

    module: str
    make: Callable[[], Slot]
    required: bool = True
    path: str = ""
    _made: tuple[Any, Slot | None] = (None, None)

    def resolve(self) -> Slot | None:
        module = sys.modules.get(self.module) or find(f"{self.module}:")
        if self._made[0] is not module:
            try:
                self._made = module, self.make()
            except UnsupportedError:
                if self.required:
                    raise
                self._made = module, None
        return self._made[1]


def same(value: Any) -> Any:
    return value


def empty_dict(_: Any) -> dict[Any, Any]:
    return {}


def copy_container(value: Any) -> Any:
    if type(value) in (dict, list, set):
        return value.copy()
    return copy.copy(value) if isinstance(value, (dict, list, set)) else value


def attribute_slot(holder: Any, name: str, start: Callable[[Any], Any] | None = None, **more: Any) -> Slot:
    """For an attribute that may also be absent, or inherited."""
    if not hasattr(holder, "__dict__") or (
        name not in vars(holder) and not isinstance(holder, type | ModuleType)
    ):
        read = partial(getattr, holder, name, ABSENT)
    else:
        read = partial(vars(holder).get, name, ABSENT)
        more["entry"] = None if isinstance(holder, type) else (vars(holder), name)

    def write(value: Any) -> None:
        if read() is value:
            return  # Writing to a class would cost every instance its cached lookups.
        if value is ABSENT:
            with contextlib.suppress(AttributeError):
                delattr(holder, name)
        else:
            setattr(holder, name, value)

    return Slot(read, write, start, **more)


def entry_slot(holder: Any, name: str, start: Callable[[Any], Any] | None, spread: Spread) -> Slot:
    """For an attribute that is always there."""
    entries = vars(holder)
    read, write = partial(entries.get, name), partial(setitem, entries, name)
    return Slot(read, write, start, spread, entry=(entries, name))


def item_slot(mapping: dict[Any, Any], key: Any, start: Callable[[Any], Any] | None = same) -> Slot:
    def write(value: Any) -> None:
        if value is ABSENT:
            mapping.pop(key, None)
        else:
            mapping[key] = value

    return Slot(partial(mapping.get, key, ABSENT), write, start, Spread.NOBODY, entry=(mapping, key))


def contents_slot(container: Any) -> Slot:
    def write(value: Any) -> None:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(value)

    return Slot(container.copy, write, container=container)


def private_contents_slot(container: Any) -> Slot:
    """Others point at the container, and each rank starts with nothing in it."""
    shared = contents_slot(container)
    return Slot(shared.read, shared.write, lambda _: [], Spread.NOBODY)


def _declare(path: str, make: Callable[[], Slot], required: bool) -> Declaration:
    def checked() -> Slot:
        find(path)
        return make()

    return Declaration(path.partition(":")[0], checked, required, path)


def setting(path: str, required: bool = True) -> Declaration:
    """An attribute that is rebound to another value."""
    return _declare(path, lambda: attribute_slot(*find_holder(path)), required)


def private(
    path: str,
    start: Callable[[Any], Any] = copy_container,
    spread: Spread = Spread.EVERYONE,
    required: bool = True,
) -> Declaration:
    """An attribute bound to an object that is changed in place. Each rank gets an object of its own."""

    def make() -> Slot:
        holder, name = find_holder(path)
        if isinstance(holder, type) or name not in vars(holder):
            return attribute_slot(holder, name, start, spread=spread)
        return entry_slot(holder, name, start, spread)

    return _declare(path, make, required)


def contents(path: str, required: bool = True) -> Declaration:
    """A dict, list or set that others point at, so that it must stay the same object."""
    return _declare(path, lambda: contents_slot(find(path)), required)


def switch(getter: str, setter: str, required: bool = True) -> Declaration:
    """State behind a pair of functions."""
    return _declare(getter, lambda: Slot(find(getter), find(setter)), required)


def once_imported(module: str, *paths: str) -> list[Declaration]:
    """Attributes that `module` patches for a while, whoever they belong to."""
    return [replace(setting(path, required=False), module=module) for path in paths]


def fixed(slot: Slot) -> Declaration:
    """A slot that needs no module."""
    return Declaration("sys", lambda: slot)
