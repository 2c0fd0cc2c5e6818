"""Routes what ranks write to stdout and stderr to a sink that is told the rank."""

import contextlib
import io
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.patching import Patches
from pgworld.scheduler import holding_turn

_NAMES = ("stdout", "stderr")


class _Routed(io.TextIOBase):
    """There is one for each stream, for good, because handlers and progress bars keep hold of it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.beneath: Any = getattr(sys, name)

    @property
    def _outside(self) -> Any:
        present = getattr(sys, self._name)
        return self.beneath if present is self or current_state() else present

    def write(self, text: str) -> int:
        state = current_state()
        sink = state and state.isolation.sink
        if state is None or not sink:
            return self._outside.write(text)
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        with holding_turn():
            sink(state.rank, self._name, text)
        return len(text)

    def flush(self) -> None:
        state = current_state()
        if state is None or state.isolation.sink is None:
            with contextlib.suppress(ValueError):  # It may have been closed since.
                self._outside.flush()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._outside.fileno()

    def close(self) -> None:
        """The stream beneath is not a rank's to close."""

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._outside, "encoding", None) or "utf-8"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outside, name)


_STREAMS = {name: _Routed(name) for name in _NAMES}


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """Ranks inherit these streams when a run starts, as they do any change that the caller makes."""
    before = {name: getattr(sys, name) for name in _NAMES}
    for name, stream in _STREAMS.items():
        if before[name] is not stream:
            stream.beneath = before[name]
        setattr(sys, name, stream)
    try:
        yield
    finally:
        for name in _NAMES:
            setattr(sys, name, before[name])


def _emit(original: Callable[..., None], handler: Any, record: logging.LogRecord) -> None:
    """A handler that was made before the run holds the stream beneath."""
    state, stream = current_state(), vars(handler).get("stream")
    if state is None or state.isolation.sink is None or stream is None:
        return original(handler, record)
    routes = (r for name, r in _STREAMS.items() if stream in (r.beneath, getattr(sys, f"__{name}__")))
    handler.stream = next(routes, stream)
    try:
        return original(handler, record)
    finally:
        handler.stream = stream


def install(patches: Patches) -> None:
    patches.wrap("logging:StreamHandler.emit", _emit)
