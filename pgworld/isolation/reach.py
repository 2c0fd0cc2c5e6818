"""Finds the outside variables that a rank's code can get at: globals, closures, defaults and attributes."""

import contextlib
import enum
import functools
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pgworld.isolation.bytecode import usage_of
from pgworld.isolation.copies import Survey, is_users_class
from pgworld.isolation.slots import ABSENT, Slot, Spread, attribute_slot, item_slot, same
from pgworld.source import Origin, origin_of

_LOOKS_UP_ANY_NAME = {"eval", "exec", "globals"}
_DESCRIPTOR_PARTS = ("__func__", "fget", "fset", "func", "__wrapped__")


@dataclass(frozen=True, eq=False)
class Place:
    """A variable. `holder` is a dict of globals, or an object of which `name` is an attribute."""

    holder: Any
    name: str
    label: str
    local: bool = False
    """A closure's variable, or a function's defaults."""
    like_argument: bool = False
    """It is copied only if it holds tensors or the like, so that a plain list can record what ranks did."""

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def read(self) -> Any:
        if self.local:
            with contextlib.suppress(ValueError):  # A closure's variable that is not bound yet.
                return getattr(self.holder, self.name)
            return ABSENT
        return (self.holder if isinstance(self.holder, dict) else vars(self.holder)).get(self.name, ABSENT)

    def slot(self) -> Slot:
        if isinstance(self.holder, dict):
            return item_slot(self.holder, self.name)
        if self.local:
            return Slot(self.read, self._write_local, same, Spread.NOBODY)
        return attribute_slot(self.holder, self.name, same, spread=Spread.NOBODY)

    def _write_local(self, value: Any) -> None:
        if value is ABSENT:
            delattr(self.holder, self.name)
        else:
            setattr(self.holder, self.name, value)


class Reach:
    """Follows names from some starting points. `skip` tells it which places to leave alone.

    `surveyed` has the surveys that still hold, by their place's key.
    """

    def __init__(
        self,
        skip: Callable[[Place], bool],
        home: str | None = None,
        surveyed: dict[tuple[int, str], Survey] | None = None,
    ) -> None:
        self.places: dict[tuple[int, str], tuple[Place, Survey]] = {}
        self.assigned: set[tuple[int, str]] = set()
        self._home, self._skip, self._surveyed = home, skip, surveyed or {}
        self._names: set[str] = set()
        self._attribute_stores: set[str] = set()
        self._stores_to_unknown: set[str] = set()
        self._handed_modules: dict[int, Any] = {}
        """Modules that code gets as values. It may assign to them through any variable."""
        self._scopes: dict[int, Any] = {}
        self._seen: set[tuple[int, bool]] = set()
        self._pending: list[tuple[Any, bool]] = []
        """Each with whether a global led to it. Such a function's closure is as good as a global."""

    def value(self, value: Any) -> Survey:
        return self._enter(Survey(value), handed=True, is_global=False)

    def _enter(self, survey: Survey, handed: bool, is_global: bool) -> Survey:
        if handed:
            self.module(survey.root)
        found = (*survey.shared.values(), *{type(part) for part in survey.copied.values()})
        self._pending += [(thing, is_global) for thing in found]
        return survey

    def module(self, module: Any) -> None:
        if type(module) is types.ModuleType:
            self._handed_modules[id(module)] = module
            self._pending.append((module, True))

    def place(self, place: Place, assigned: bool = False) -> None:
        if self._skip(place):
            return
        known = self.places.get(place.key)
        if known is None or known[0].like_argument > place.like_argument:
            in_local_class = isinstance(place.holder, type) and "<locals>" in place.holder.__qualname__
            is_global = not (place.like_argument or in_local_class)
            value, survey = place.read(), self._surveyed.get(place.key)
            if survey is None or survey.root is not value:
                survey = Survey(value)
            self.places[place.key] = place, self._enter(survey, place.local, is_global)
        if assigned:
            self.assigned.add(place.key)

    def code(
        self, code: types.CodeType, scope: dict[str, Any] | None, package: str = "", cls: Any = None
    ) -> None:
        """`scope` is the code's globals, or None if every rank has its own already."""
        usage = usage_of(code)
        self._names |= usage.names
        self._attribute_stores |= usage.attribute_stores
        for name in usage.imports:
            candidates = (name, name.partition(".")[0], f"{package}.{name}".rstrip("."))
            for found in candidates:
                self.module(sys.modules.get(found))
        if scope is not None:
            names = (
                scope.keys() if usage.global_loads & _LOOKS_UP_ANY_NAME else usage.global_loads & scope.keys()
            )
            for name in [name for name in names if name.isidentifier() and not name.startswith("__")]:
                self.place(Place(scope, name, name))
            for name in usage.global_stores:
                self.place(Place(scope, name, name), assigned=True)
        for first, *middle, name in usage.dotted_stores:
            holder = cls if first == "cls" else (scope or {}).get(first, sys.modules.get(first))
            for step in middle:
                holder = vars(holder).get(step) if isinstance(holder, types.ModuleType | type) else None
            if isinstance(holder, types.ModuleType | type | types.FunctionType) and not name.startswith("__"):
                self.place(_attribute(holder, name), assigned=True)
            elif holder is None and not middle:
                self._stores_to_unknown.add(name)

    def finish(self) -> None:
        """Follow everything found so far, until nothing new turns up."""
        count = -1
        while self._pending or count != len(self.places):
            while self._pending:
                self._follow(*self._pending.pop())
            count = len(self.places)
            for scope in list(self._scopes.values()):
                for name in self._stores_to_unknown if id(scope) in self._handed_modules else ():
                    self.place(_attribute(scope, name), assigned=True)
                for name in self._names & vars(scope).keys():
                    if not name.startswith("__"):
                        stored = name in self._attribute_stores and not hasattr(vars(scope)[name], "__get__")
                        self.place(_attribute(scope, name), assigned=stored)

    def _follow(self, thing: Any, is_global: bool, cls: type | None = None) -> None:
        if (id(thing), is_global) in self._seen:
            return
        self._seen.add((id(thing), is_global))
        kind = type(thing)
        if kind is types.FunctionType:
            self._function(thing, is_global, cls)
        elif kind is types.ModuleType:
            file = vars(thing).get("__file__") or next(iter(vars(thing).get("__path__", ())), None)
            if self._is_home(thing.__name__) or (file and origin_of(file) == Origin.USER):
                self._scopes[id(thing)] = thing
        elif issubclass(kind, type) and (is_users_class(thing) or self._is_home(thing.__module__)):
            self._pending += [(other, is_global) for other in (*thing.__mro__[1:], kind)]
            if not issubclass(thing, enum.Enum):
                self._scopes[id(thing)] = thing
            # A test class's other tests are never called, and may be many.
            for name, member in list(vars(thing).items()):
                if not name.startswith("test") or name in self._names or issubclass(thing, torch.nn.Module):
                    self._follow(member, is_global, thing)
        elif kind in (staticmethod, classmethod, property, functools.cached_property):
            for part in _DESCRIPTOR_PARTS:
                self._follow(getattr(thing, part, None), is_global, cls)

    def _function(self, function: types.FunctionType, is_global: bool, cls: type | None) -> None:
        code, title = function.__code__, function.__qualname__
        local = functools.partial(Place, local=True, like_argument=not is_global)
        cells = {
            name: local(cell, "cell_contents", f"{name} (used by {title})")
            for name, cell in zip(code.co_freevars, function.__closure__ or ())
        }
        is_users = origin_of(code.co_filename) == Origin.USER
        if not is_users and not self._is_home(function.__globals__.get("__name__")):
            # A library's wrapper, such as a decorator's, may lead to the user's function.
            inner = [cell.read() for cell in cells.values()]
            self._pending += [(each, is_global) for each in inner if type(each) is types.FunctionType]
            return
        for name, place in cells.items():
            self.place(place, assigned=is_global and name in usage_of(code).cell_stores)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.place(local(function, name, f"the defaults of {title}"))
        self.code(code, function.__globals__, function.__globals__.get("__package__") or "", cls)

    def _is_home(self, module: str | None) -> bool:
        return self._home is not None and (module or "").partition(".")[0] == self._home


def _attribute(holder: Any, name: str) -> Place:
    label = f"{holder.__name__}.{name}"
    return Place(vars(holder) if isinstance(holder, types.ModuleType) else holder, name, label)


def home_of(function: Any) -> str | None:
    """If the function that ranks are given is installed, its package counts as the user's."""
    code = getattr(function, "__code__", None)
    if code is None or origin_of(code.co_filename) != Origin.INSTALLED:
        return None
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return None if package == "pgworld" else package
