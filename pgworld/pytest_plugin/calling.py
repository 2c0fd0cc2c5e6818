"""Calls a marked test in the way that its kind needs: plain, Hypothesis's or unittest's."""

import contextlib
import copy
import functools
import inspect
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch.distributed as dist

from pgworld.pytest_plugin.on_rank import Deferred, Itself, RankTest, current_rank
from pgworld.pytest_plugin.running import WorldTest
from pgworld.pytest_plugin.stand_ins import subtest

__tracebackhide__ = True
_LAUNCH_VALUES = {"rank": current_rank, "world_size": dist.get_world_size}


def call_function(item: pytest.Function) -> None:
    function = inspect.unwrap(item.obj, stop=lambda wrapper: not _is_tracer(wrapper))
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    _call(WorldTest(item, item.instance), function, arguments)


def _is_tracer(function: Any) -> bool:
    """Whether this is what `--trace` puts around a test. It would stop every rank in one debugger."""
    return getattr(function, "__globals__", {}).get("__name__") == "_pytest.debugging"


def _call(test: WorldTest, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
    if hasattr(function, "hypothesis"):
        from pgworld.pytest_plugin.examples import run_examples

        run_examples(test, function, arguments)
    elif inspect.ismethod(function) and function.__self__ is test.item.instance:
        test.run(function.__func__, [function.__self__], arguments)
    else:
        test.run(function, [], arguments)


@contextlib.contextmanager
def on_ranks(item: pytest.Function) -> Iterator[None]:
    """While unittest runs a `TestCase` here, its method runs `setUp`, itself and `tearDown` on the ranks."""
    case, name, before = item.instance, item.originalname, item.obj
    if isinstance(case, unittest.IsolatedAsyncioTestCase):
        pytest.fail("the world marker cannot run an IsolatedAsyncioTestCase; use a TestCase", pytrace=False)
    # torch's TestCase replaces the method with a wrapper that is tied to this instance, not to a rank's copy.
    vars(case).pop(name, None)
    method = getattr(case, name)
    test = WorldTest(item, copy.copy(case), [Deferred("setUp", _set_up, {"test": Itself})])
    wanted = _LAUNCH_VALUES.keys() & inspect.signature(method).parameters.keys()

    @functools.wraps(method)
    def run() -> None:
        _call(test, method, {key: Deferred(key, _LAUNCH_VALUES[key], {}) for key in wanted})

    replacements = {name: run, "setUp": lambda: None, "tearDown": lambda: None}
    vars(case).update(replacements)
    item.obj = run
    item.config.option.trace = False  # pytest would trace this thread, and not a rank.
    try:
        yield
    finally:
        item.obj, item.config.option.trace = before, test.tracing
        for replaced in replacements:
            vars(case).pop(replaced, None)


def _set_up(test: RankTest) -> None:
    case = test.instance
    for name, read in _LAUNCH_VALUES.items():
        if not hasattr(type(case), name):
            vars(case).setdefault(name, read())
    case._cleanups, case.subTest = _Cleanups(test), subtest
    case.setUp()
    if type(case).tearDown is not unittest.TestCase.tearDown:
        case._cleanups.expect()
        test.on_teardown(case.tearDown)


class _Cleanups(list[Any]):
    """A case's list of cleanups. Tearing down takes a second run, so that is asked for only when needed."""

    def __init__(self, test: RankTest) -> None:
        self._test, self._expected = test, False

    def expect(self) -> None:
        if not self._expected:
            self._expected = True
            self._test.on_teardown(self._run)

    def append(self, cleanup: Any) -> None:
        super().append(cleanup)
        self.expect()

    def _run(self) -> None:
        """`doCleanups` would swallow errors here."""
        with contextlib.ExitStack() as stack:
            for function, args, kwargs in self:
                stack.callback(function, *args, **kwargs)
