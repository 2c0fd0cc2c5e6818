"""Turns a test and its fixtures into the arguments of one `World.run`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytest

from pgworld.isolation.copies import is_users_class
from pgworld.pytest_plugin.on_rank import Deferred, Itself, Plan, Sent
from pgworld.pytest_plugin.other_processes import pytests_settings
from pgworld.pytest_plugin.stand_ins import stand_in_for

_tokens = itertools.count()
_CONTAINERS = (list, dict, set, tuple, bytearray)
_CONSTANTS = (type(None), bool, int, float, str, bytes)


class Packing:
    """Each value is an argument of its own, so that ranks get copies of just those that hold tensors.

    The private ones are copied whatever they hold: `self`, parameters, and Hypothesis's examples.
    """

    def __init__(
        self, item: pytest.Function, instance: Any, private: Iterable[Any], on_threads: bool
    ) -> None:
        self._item, self._on_threads = item, on_threads
        self._values: dict[str, Any] = {}
        self._packed: dict[int, tuple[Any, Any]] = {}
        """By id: a value, which this keeps alive, and what stands for it in the plan."""
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        self._private = {*map(id, private), *(id(p) for p in parameters if isinstance(p, _CONTAINERS))}
        self._instance = None
        if instance is not None:
            self._instance = self._send("self", instance, private=True)
            self._packed[id(item.instance)] = instance, self._instance

    def plan(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        last: Iterable[Deferred],
    ) -> tuple[Plan, dict[str, Any]]:
        """The arguments of `run_test`. `last` are set up after the test's own fixtures."""
        first = [] if self._on_threads else [pytests_settings(self._item.config)]
        deferred = [value for value in self._item.funcargs.values() if isinstance(value, Deferred)]
        fixtures = [self._pack(fixture.name, fixture) for fixture in (*first, *deferred, *last)]
        packed = [self._pack("args", value) for value in args], self._pack_all(kwargs)
        installed = self._instance is not None and not is_users_class(type(self._item.instance))
        return Plan(next(_tokens), fixtures, function, *packed, self._instance, installed), self._values

    def _pack_all(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._pack(name, value) for name, value in values.items()}

    def _pack(self, name: str, value: Any) -> Any:
        if value is Itself or type(value) in _CONSTANTS:
            return value
        if id(value) not in self._packed:
            if isinstance(value, Deferred):
                packed: Any = Deferred(
                    value.name, value.function, self._pack_all(value.arguments), value.method
                )
            elif stand_in := stand_in_for(value, self._on_threads):
                packed = stand_in
            else:
                packed = self._send(name, value, id(value) in self._private)
            self._packed[id(value)] = value, packed
        return self._packed[id(value)][1]

    def _send(self, name: str, value: Any, private: bool) -> Sent:
        while name in self._values:
            name += "_"
        boxed = private and self._on_threads
        # A world copies the whole of an argument that holds an array.
        self._values[name] = (value, np.empty(0)) if boxed else value
        return Sent(name, boxed)
