"""Each rank's own version of those of pytest's fixtures that record what one process does."""

import contextlib
import logging
import sys
import types
import unittest
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from _pytest.capture import CaptureResult, FDCapture, FDCaptureBinary, SysCapture, SysCaptureBinary
from _pytest.logging import LogCaptureHandler, caplog_handler_key, caplog_records_key, catching_logs

from pgworld.errors import UnsupportedError
from pgworld.isolation.copies import Survey
from pgworld.isolation.rank import current_state
from pgworld.pytest_plugin.on_rank import Deferred, Itself, RankTest
from pgworld.scheduler import holding_turn

__tracebackhide__ = True


def stand_in_for(value: Any, on_threads: bool) -> Deferred | None:
    shared = value if on_threads else None
    kind = type(value)
    if issubclass(kind, pytest.FixtureRequest):
        node = types.SimpleNamespace(name=value.node.name, nodeid=value.node.nodeid)
        facts = {name: getattr(value, name) for name in ("param", "fixturename") if hasattr(value, name)}
        facts |= {} if on_threads else {"node": node}
        return Deferred("request", RankRequest, {"test": Itself, "shared": shared, "facts": facts})
    if kind is pytest.LogCaptureFixture:
        levels = {name: logging.getLogger(name).level for name in value._initial_logger_levels}
        form = value.handler.formatter  # It holds pytest's terminal.
        form = form if on_threads else logging.Formatter(form._fmt, form.datefmt)
        return Deferred("caplog", _caplog, {"levels": levels, "least": value.handler.level, "form": form})
    if kind is pytest.CaptureFixture:
        return Deferred("capsys", _capture, {"kind": value.captureclass, "shared": shared})
    if kind is pytest.WarningsRecorder:
        return Deferred("recwarn", _recwarn, {})
    if kind is pytest.MonkeyPatch and not on_threads:
        return Deferred("monkeypatch", _monkeypatch, {})
    if kind is getattr(pytest, "Subtests", None):
        return Deferred("subtests", _subtests, {})
    return None


class RankRequest:
    """A `request` whose finalizers and fixtures are the rank's."""

    def __init__(self, test: RankTest, shared: pytest.FixtureRequest | None, facts: dict[str, Any]) -> None:
        self._test, self._shared, self.instance = test, shared, test.instance
        self._copies: dict[int, Any] = {}
        vars(self).update(facts)

    def addfinalizer(self, finalizer: Callable[[], object]) -> None:
        self._test.on_teardown(finalizer)

    def getfixturevalue(self, name: str) -> Any:
        with holding_turn():
            value = self.__getattr__("getfixturevalue")(name)
        return self._own(value)

    def _own(self, value: Any) -> Any:
        if isinstance(value, Deferred):
            known = self._test.by_name.get(value.name)
            arguments = {} if known else {name: self._own(each) for name, each in value.arguments.items()}
            return self._test.resolve(known or Deferred(value.name, value.function, arguments, value.method))
        if stand_in := stand_in_for(value, on_threads=True):
            return self._test.resolve(stand_in)
        survey = Survey(value)
        return survey.copy(self._copies) if survey.owned else value

    def __getattr__(self, name: str) -> Any:
        if self._shared is None and hasattr(pytest.FixtureRequest, name):
            raise UnsupportedError(
                f"request.{name} stays in pytest's process. Use it in an ordinary fixture, and ask for that."
            )
        return getattr(self._shared, name)


def _caplog(levels: dict[str | None, int], least: int, form: logging.Formatter) -> Iterator[Any]:
    handler, state = LogCaptureHandler(), current_state()
    handler.setLevel(least)
    handler.setFormatter(form)
    handler.addFilter(lambda record: current_state() is state)  # Ranks share torch's loggers.
    node: Any = types.SimpleNamespace(stash=pytest.Stash())
    node.stash[caplog_handler_key], node.stash[caplog_records_key] = handler, {"call": handler.records}
    caplog = pytest.LogCaptureFixture(node, _ispytest=True)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    with catching_logs(handler):
        yield caplog


class _RankCapture(pytest.CaptureFixture[Any]):
    """Threads share their file descriptors, so what reaches those goes to the rank that reads next."""

    def __init__(self, kind: Any, shared: Any) -> None:
        own: Any = (
            {FDCapture: SysCapture, FDCaptureBinary: SysCaptureBinary}.get(kind, kind) if shared else kind
        )
        super().__init__(own, shared and shared.request, _ispytest=True)
        self._shared = shared

    def readouterr(self) -> CaptureResult[Any]:
        own = super().readouterr()
        rest = self._shared.readouterr() if self._shared else None
        return CaptureResult(rest.out + own.out, rest.err + own.err) if rest else own

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        before = super().readouterr()
        try:
            yield
        finally:
            # Capture is switched off for the whole process, so that must not last across a hand-over.
            written, streams = super().readouterr(), (sys.stdout, sys.stderr)
            self._captured_out, self._captured_err = before
            self._suspend()
            with holding_turn(), self._shared.disabled() if self._shared else contextlib.nullcontext():
                for stream, text in zip((sys.stdout, sys.stderr), written):
                    stream.write(text if isinstance(text, str) else text.decode(errors="replace"))
            sys.stdout, sys.stderr = streams


def _capture(kind: Any, shared: Any) -> Iterator[Any]:
    capture = _RankCapture(kind, shared)
    capture._start()
    yield capture
    capture.close()


def _recwarn() -> Iterator[Any]:
    with pytest.WarningsRecorder(_ispytest=True) as recorder:
        warnings.simplefilter("default")
        yield recorder


def _monkeypatch() -> Iterator[Any]:
    with pytest.MonkeyPatch.context() as patches:
        yield patches


def _subtests() -> Any:
    return types.SimpleNamespace(test=subtest)


@contextlib.contextmanager
def subtest(msg: Any = None, **parameters: Any) -> Iterator[None]:
    """The first failure ends the test: a rank that went on would be out of step with the others."""
    try:
        yield
    except (pytest.skip.Exception, unittest.SkipTest):
        pass
    except (Exception, pytest.fail.Exception) as error:
        words = [f"[{msg}]"] * (msg is not None) + [f"{name}={value!r}" for name, value in parameters.items()]
        error.add_note(f"in subtest {' '.join(words)}")
        raise
