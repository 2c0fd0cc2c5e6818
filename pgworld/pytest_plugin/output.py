"""Labels what ranks print and log."""

import contextlib
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator

import pytest

from pgworld.isolation.rank import current_state
from pgworld.rank_sets import format_ranks, group_ranks


class Output:
    """A world's sink. Captured text is held back, so that ranks that wrote the same can be merged."""

    def __init__(self, config: pytest.Config) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._live = config.getoption("capture", "no") in ("no", "tee-sys")
        self._held: dict[str, dict[int, list[str]]] = {name: defaultdict(list) for name in self._streams}
        self._mid_line: dict[str, int] = {}

    def __call__(self, rank: int, name: str, text: str) -> None:
        if not self._live:
            self._held[name][rank].append(text)
            return
        stream = self._streams[name]
        for line in text.splitlines(keepends=True):
            writer = self._mid_line.pop(name, None)
            stream.write(line if writer == rank else "\n" * (writer is not None) + f"[rank {rank}] {line}")
            if not line.endswith(("\n", "\r")):
                self._mid_line[name] = rank
        stream.flush()

    def release(self) -> None:
        for name, held in self._held.items():
            for ranks, text in group_ranks((rank, "".join(held[rank])) for rank in sorted(held)):
                label = format_ranks(ranks)
                self._streams[name].write("".join(f"[{label}] {line}\n" for line in text.splitlines()))


class _Labelled(logging.Formatter):
    def __init__(self, formatter: logging.Formatter) -> None:
        self._formatter = formatter

    def format(self, record: logging.LogRecord) -> str:
        state = current_state()
        return (f"[rank {state.rank}] " if state else "") + self._formatter.format(record)


@contextlib.contextmanager
def labelled_logs(config: pytest.Config) -> Iterator[None]:
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    handlers = (plugin.report_handler, plugin.log_cli_handler, plugin.log_file_handler) if plugin else ()
    formatters = {handler: handler.formatter for handler in handlers if handler.formatter}
    for handler, formatter in formatters.items():
        handler.formatter = _Labelled(formatter)
    try:
        yield
    finally:
        for handler, formatter in formatters.items():
            handler.formatter = formatter
