"""Runs one test function in one world."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pytest
from _pytest.debugging import pytestPDB

from pgworld.errors import BackendUnavailableError, Error, UnsupportedError
from pgworld.pytest_plugin import on_rank, other_processes
from pgworld.pytest_plugin.failures import FAILURE, Failure
from pgworld.pytest_plugin.marker import on_threads, settings
from pgworld.pytest_plugin.output import Output, labelled_logs
from pgworld.pytest_plugin.packing import Packing
from pgworld.trace import Record
from pgworld.world import World

__tracebackhide__ = True


class WorldTest:
    """`instance` is what ranks copy their `self` from. `last` are set up after the test's fixtures."""

    def __init__(self, item: pytest.Function, instance: Any, last: Sequence[on_rank.Deferred] = ()) -> None:
        self.item, self._instance, self._last = item, instance, last
        self.options = settings(item) or {}
        self.on_threads = on_threads(self.options)
        self.tracing = item.config.getoption("trace", False)

    def run(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        private: Iterable[Any] = (),
        more: Sequence[on_rank.Deferred] = (),
    ) -> None:
        config = self.item.config
        if self.tracing and self.on_threads:
            function = partial(_trace_on_one_rank, pytestPDB._init_pdb("runcall"), function)
        packing = Packing(self.item, self._instance, private, self.on_threads)
        plan, values = packing.plan(function, args, kwargs, [*more, *self._last])
        with contextlib.ExitStack() as stack:
            output = Output(config)
            stack.callback(output.release)
            stack.callback(on_rank.forget, plan.token)
            stack.enter_context(labelled_logs(config))
            if not self.on_threads:
                stack.enter_context(other_processes.picklable(type(self._instance)))
            world = stack.enter_context(self._start())
            world.output = output
            failure = self._run_and_tear_down(world, plan, values)
        if failure is not None:
            self.item.stash[FAILURE] = failure
            raise failure.annotated(self.item)

    def _start(self) -> World:
        config = self.item.config
        try:
            return World(**self.options)
        except (BackendUnavailableError, UnsupportedError) as error:
            # An option for the whole suite may not go with what one test asks for.
            if isinstance(error, UnsupportedError) and not (
                config.option.world_backend or config.option.world_host
            ):
                raise
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None

    def _run_and_tear_down(self, world: World, plan: on_rank.Plan, values: dict[str, Any]) -> Failure | None:
        results, failure = _attempt(world, on_rank.run_test, plan, **values)
        if returned := next((kind for _, kind in results if kind), None):
            message = f"Test functions should return None, but {self.item.nodeid} returned a {returned}."
            warnings.warn(pytest.PytestReturnNotNoneWarning(message), stacklevel=1)
        if failure is None and not any(unfinished for unfinished, _ in results):
            return None
        _, later = _attempt(world, on_rank.tear_down, plan.token)
        if failure is None or later is None:
            return failure or later
        # After a skip on some ranks, a teardown may wait in vain for ranks that never set up.
        if failure.is_skip and later.is_real and later.by_rank:
            return later
        failure.later = later
        return failure


def _attempt(
    world: World, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[list[Any], Failure | None]:
    task = function if world.options.host == "threads" else partial(other_processes.call, function)
    try:
        return world.run(task, *args, **kwargs), None
    except BaseException as error:
        in_teardown = function is on_rank.tear_down
        own = {id(e): other_processes.restored(e) for e in (error, *world.failures.values())}
        by_rank = {rank: own[id(failure)] for rank, failure in world.failures.items()}
        return [], Failure(own[id(error)], by_rank, _records(world), world.options.schedule, in_teardown)


def _records(world: World) -> Sequence[Record]:
    try:
        return world.trace
    except Error:  # The ranks' processes have died.
        return ()


def _trace_on_one_rank(debugger: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = partial(function, *args, **kwargs)
    return call() if on_rank.current_rank() else debugger.runcall(call)
