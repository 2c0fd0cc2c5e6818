"""What a rank that is a process of its own lacks of pytest, and how its outcomes get back."""

import contextlib
import io
import logging
import os
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest
from _pytest import assertion
from _pytest.assertion import util
from _pytest.config import get_config
from _pytest.terminal import TerminalReporter

from pgworld.failures import linked
from pgworld.patching import Patches
from pgworld.pytest_plugin.on_rank import Deferred

__tracebackhide__ = True
_OUTCOMES = ("skip", "xfail", "fail")


def pytests_settings(config: pytest.Config) -> Deferred:
    settings = {"filters": warnings.filters, "level": logging.root.level, "verbosity": config.option.verbose}
    return Deferred("pytest's settings", _apply_settings, settings)


def _apply_settings(filters: list[Any], level: int, verbosity: int) -> None:
    warnings.resetwarnings()
    vars(warnings)["filters"].extend(filters)
    logging.root.setLevel(level)
    util._reprcompare = partial(_explain_comparison, verbosity)


def _explain_comparison(verbosity: int, *comparison: Any) -> str | None:
    """pytest needs a `Config` for this, which is slow to make, so it waits until an assertion has failed."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        config = get_config()
        config.parse(["--noconftest", "-s", "--assert=plain", f"--verbosity={verbosity}", "-c", os.devnull])
        config.option.assertmode = "rewrite"
        config.pluginmanager.register(TerminalReporter(config, io.StringIO()), "terminalreporter")
        item: Any = types.SimpleNamespace(config=config, ihook=config.hook)
        with contextlib.closing(assertion.pytest_runtest_protocol(item)) as protocol:
            next(protocol)
            assert util._reprcompare is not None
            return util._reprcompare(*comparison)


@contextlib.contextmanager
def picklable(kind: type) -> Iterator[None]:
    """A test's class travels whole, but Hypothesis's wrappers of its methods cannot. No rank needs them."""
    patches = Patches()
    for base in kind.__mro__:
        for name, member in list(vars(base).items()):
            if isinstance(member, types.FunctionType) and hasattr(member, "hypothesis"):
                patches.set(base, name, None)
    try:
        yield
    finally:
        patches.undo()


class _Carried(BaseException):
    """pytest's outcomes claim to be built in, so pickle would bring them back as classes unknown to it."""


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In the rank's process."""
    try:
        return function(*args, **kwargs)
    except BaseException as raised:
        error = raised
    # Frames arrive without their variables, so pytest could not tell there which of them to hide.
    info = pytest.ExceptionInfo.from_exception(error)
    entry = linked(shown._rawentry for shown in info.traceback.filter(info))
    if name := next((name for name in _OUTCOMES if isinstance(error, getattr(pytest, name).Exception)), None):
        attributes, error = vars(error), _Carried(name)
        vars(error).update(attributes)
    raise error.with_traceback(entry)


def restored(error: BaseException) -> BaseException:
    """In pytest's process: what the rank raised."""
    if not isinstance(error, _Carried):
        return error
    outcome = getattr(pytest, error.args[0]).Exception(vars(error)["msg"])
    vars(outcome).update(vars(error))
    return outcome.with_traceback(error.__traceback__)
