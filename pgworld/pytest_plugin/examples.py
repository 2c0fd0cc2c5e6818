"""Hypothesis runs in pytest's thread, and each of its examples in a fresh world."""

import collections
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import hypothesis
import pytest
from hypothesis import HealthCheck, control, reporting
from hypothesis.strategies import DataObject

from pgworld.errors import UnsupportedError
from pgworld.isolation.claims import own_attribute
from pgworld.pytest_plugin.on_rank import Deferred
from pgworld.pytest_plugin.running import WorldTest
from pgworld.scheduler import holding_turn

__tracebackhide__ = True


def _allow_assume() -> None:
    """In another process there is no example to consult, but a false assumption still rejects it."""
    warnings.filterwarnings("ignore", "Using `(assume|reject)` outside")


_ELSEWHERE = Deferred("hypothesis", _allow_assume, {})


def adjust_settings(item: pytest.Function) -> None:
    """Turn off the checks that a world would trip for no fault of the test's."""
    function: Any = getattr(item.obj, "__func__", item.obj)
    own = function._hypothesis_internal_use_settings
    suppressed = {*own.suppress_health_check, HealthCheck.differing_executors}
    if not any(_lasts_across_examples(item, name) for name in item._fixtureinfo.argnames):
        suppressed.add(HealthCheck.function_scoped_fixture)
    # The default deadline would time the world's start and torch's lazy imports.
    deadline = None if own.deadline == hypothesis.settings().deadline else own.deadline
    # That phase follows only pytest's thread, so it would blame lines of pgworld's.
    phases = [phase for phase in own.phases if phase is not hypothesis.Phase.explain]
    function._hypothesis_internal_use_settings = hypothesis.settings(
        own, suppress_health_check=list(suppressed), deadline=deadline, phases=phases
    )


def _lasts_across_examples(item: pytest.Function, name: str) -> bool:
    value = item.funcargs[name]
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if name in ("world_size", "request") or isinstance(value, Deferred) or parameters.get(name, ...) is value:
        return False
    return item._fixtureinfo.name2fixturedefs[name][-1].scope == "function"


def run_examples(test: WorldTest, function: Any, fixtures: dict[str, Any]) -> None:
    inner = function.hypothesis.inner_test
    given = {id(value) for value in fixtures.values()}

    @functools.wraps(inner)
    def run_example(*args: Any, **kwargs: Any) -> None:
        example = _Example(test.on_threads)
        drawn = [value for value in (*args, *kwargs.values()) if id(value) not in given]
        named = {name: example.share(value) for name, value in kwargs.items()}
        joining = [Deferred("hypothesis", example.join, {})] if test.on_threads else [_ELSEWHERE]
        test.run(inner, list(map(example.share, args)), named, drawn, joining)

    # Its key in the database of examples.
    vars(run_example)["_hypothesis_internal_add_digest"] = test.item.nodeid.encode()
    function.hypothesis.inner_test = run_example
    try:
        function(**fixtures)
    finally:
        function.hypothesis.inner_test = inner


class _Example:
    """Lets ranks on threads use `assume`, `note`, `event`, `target` and `data()`, which are per thread."""

    def __init__(self, on_threads: bool) -> None:
        self._on_threads = on_threads
        self._context = control.current_build_context()
        self._reporter = reporting.current_reporter()
        self._settings = hypothesis.settings()
        self._noted: collections.Counter[str] = collections.Counter()
        self._joined = False

    def join(self) -> None:
        control._current_build_context.value = self._context
        hypothesis._settings.default_variable.value = self._settings
        reporting.reporter.value = functools.partial(self._note, collections.Counter())
        own_attribute(self._context.data, "target_observations")
        if self._joined:  # One rank's targets guide the search.
            self._context.data.target_observations = {}
        self._joined = True

    def _note(self, own: collections.Counter[str], text: str) -> None:
        """What every rank notes is shown once."""
        own[text] += 1
        if own[text] > self._noted[text]:
            self._noted[text] += 1
            self._reporter(text)

    def share(self, value: Any) -> Any:
        if not isinstance(value, DataObject):
            return value
        if not self._on_threads:
            raise UnsupportedError("st.data() needs host='threads'; on other hosts, draw in @given")
        draws: list[Callable[[], Any]] = []
        return Deferred("data", lambda: _Draws(value, draws), {})


class _Draws:
    """The first rank to make its nth draw makes it for all."""

    def __init__(self, data: DataObject, draws: list[Callable[[], Any]]) -> None:
        self._data, self._draws, self._count = data, draws, 0

    def draw(self, strategy: Any, label: Any = None) -> Any:
        if self._count == len(self._draws):
            with holding_turn():
                try:
                    value = self._data.draw(strategy, label=label)
                    self._draws.append(lambda: copy.deepcopy(value))
                except BaseException as error:
                    self._draws.append(functools.partial(_raise, error))
        self._count += 1
        return self._draws[self._count - 1]()

    __call__ = draw


def _raise(error: BaseException) -> None:
    raise error
