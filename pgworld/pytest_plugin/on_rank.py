"""What a rank does for one test. Nothing here holds a pytest item, so that it can travel to a process."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from pgworld.errors import UsageError

__tracebackhide__ = True


@dataclass(eq=False)
class Deferred:
    """The value of a fixture that each rank computes for itself."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    method: bool = False
    """The function takes the rank's copy of the test's `self`."""

    def __repr__(self) -> str:
        return f"<{self.name}, which differs by rank>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


@dataclass(frozen=True)
class Sent:
    """Stands for one of the values that `World.run` hands to each rank."""

    name: str
    boxed: bool
    """The value is the first item of a tuple."""


class Itself:
    """Stands for the `RankTest`."""


@dataclass
class Plan:
    token: int
    fixtures: list[Deferred]
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    instance: Sent | None
    copy_instance: bool
    """A world does not copy the instances of installed classes."""


_unfinished: dict[tuple[int, int], "RankTest"] = {}
"""By plan and rank: the tests whose teardown is still to come."""


def current_rank() -> int:
    import torch.distributed as dist

    return dist.get_rank()


class RankTest:
    def __init__(self, plan: Plan, values: dict[str, Any]) -> None:
        self.rank = current_rank()
        self._key, self._values = (plan.token, self.rank), values
        self._computed: dict[Deferred, Any] = {}
        self.by_name: dict[str, Deferred] = {}
        self._teardown = contextlib.ExitStack()
        if plan.instance and plan.instance.boxed and plan.copy_instance:
            values[plan.instance.name] = [copy.copy(self.resolve(plan.instance))]
        self.instance = self.resolve(plan.instance)

    def resolve(self, value: Any) -> Any:
        if isinstance(value, Sent):
            return self._values[value.name][0] if value.boxed else self._values[value.name]
        if isinstance(value, Deferred):
            if value not in self._computed:
                self._computed[value] = self._set_up(value)
                self.by_name[value.name] = value
            return self._computed[value]
        return self if value is Itself else value

    def on_teardown(self, action: Callable[..., object], /, *args: Any) -> None:
        _unfinished[self._key] = self
        self._teardown.callback(action, *args)

    def _set_up(self, fixture: Deferred) -> Any:
        arguments = {name: self.resolve(value) for name, value in fixture.arguments.items()}
        if inspect.iscoroutinefunction(fixture.function) or inspect.isasyncgenfunction(fixture.function):
            raise UsageError(f"the fixture {fixture.name!r} runs on the ranks, so it cannot be async")
        value = fixture.function(*[self.instance] * fixture.method, **arguments)
        if not inspect.isgeneratorfunction(fixture.function):
            return value
        for yielded in value:
            self.on_teardown(_finish, fixture.name, value)
            return yielded
        raise UsageError(f"the fixture {fixture.name!r} did not yield a value")


def _finish(name: str, generator: Generator[Any, None, None]) -> None:
    for _ in generator:
        raise UsageError(f"the fixture {name!r} has more than one yield")


def run_test(plan: Plan, /, **values: Any) -> tuple[bool, str | None]:
    """Returns whether there is anything to tear down, and the type of what the test returned, if it did."""
    test = RankTest(plan, values)
    for fixture in plan.fixtures:
        test.resolve(fixture)
    kwargs = {name: test.resolve(value) for name, value in plan.kwargs.items()}
    result = plan.function(*map(test.resolve, plan.args), **kwargs)
    if inspect.iscoroutine(result):
        import asyncio

        result = asyncio.run(result)
    return test._key in _unfinished, None if result is None else type(result).__name__


def tear_down(token: int) -> None:
    """This is a run of its own: a collective in a failed rank's teardown must not meet the others' tests."""
    if test := _unfinished.pop((token, current_rank()), None):
        test._teardown.close()


def forget(token: int) -> None:
    for key in [key for key in _unfinished if key[0] == token]:
        del _unfinished[key]
