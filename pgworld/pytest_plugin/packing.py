"""Turns a test and its fixtures into the arguments of one `World.run`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytest

from pgworld.isolation.copies import is_users_class
from pgworld.pytest_plugin.on_rank import Deferred, Itself, Plan, Sent
from pgworld.pytest_plugin.stand_ins import process_settings, stand_in_for

_tokens = itertools.count()
_CONTAINERS = (list, dict, set, tuple, bytearray)


class Packing:
    """Each value is an argument of its own, so that ranks get copies of just those that hold tensors.

    The `private` ones are copied whatever they hold: `self`, parameters, and Hypothesis's examples.
    """

    def __init__(self, item: pytest.Function, instance: Any, on_threads: bool) -> None:
        self._item, self._on_threads = item, on_threads
        self._private: list[Any] = []
        self._values: list[Any] = []
        self._packed: dict[int, Any] = {}
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        self._private_ids = {id(value) for value in parameters if isinstance(value, _CONTAINERS)}
        self._instance = None
        if instance is not None:
            self._instance = self._packed[id(item.instance)] = self._send(instance, private=True)

    def make_private(self, values: Iterable[Any]) -> None:
        self._private_ids.update(map(id, values))

    def plan(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        last: Iterable[Deferred],
    ) -> tuple[Any, ...]:
        """The arguments of `run_test`. `last` are set up after the test's own fixtures."""
        first = [] if self._on_threads else [process_settings()]
        deferred = [value for value in self._item.funcargs.values() if isinstance(value, Deferred)]
        fixtures = [self._pack(fixture) for fixture in (*first, *deferred, *last)]
        packed = list(map(self._pack, args)), {name: self._pack(value) for name, value in kwargs.items()}
        installed = self._instance is not None and not is_users_class(type(self._item.instance))
        plan = Plan(next(_tokens), fixtures, function, *packed, self._instance, installed)
        # A list that holds an array is copied whole.
        return plan, self._private and [*self._private, np.empty(0)], *self._values

    def _pack(self, value: Any) -> Any:
        if value is Itself:
            return value
        if id(value) not in self._packed:
            if isinstance(value, Deferred):
                arguments = {name: self._pack(argument) for name, argument in value.arguments.items()}
                packed: Any = Deferred(value.name, value.function, arguments, value.method)
            elif stand_in := stand_in_for(value, self._on_threads):
                arguments = {n: v if v is Itself else self._send(v) for n, v in stand_in.arguments.items()}
                packed = Deferred(stand_in.name, stand_in.function, arguments)
            else:
                packed = self._send(value, id(value) in self._private_ids)
            self._packed[id(value)] = packed
            self._packed[~id(value)] = value  # An id means something only while its object lives.
        return self._packed[id(value)]

    def _send(self, value: Any, private: bool = False) -> Sent:
        values = self._private if private else self._values
        values.append(value)
        return Sent(len(values) - 1, private)
