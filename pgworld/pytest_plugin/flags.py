"""The plug-in's command-line options."""

import argparse
import functools
from collections.abc import Callable, Sequence

import pytest

from pgworld.options import HOSTS

DEFAULT_TIMEOUT_SECONDS = 300


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("pgworld", "tests that run on several ranks").addoption
    unless = "for tests whose world marker names none. A list with commas runs each"
    add("--world-backend", metavar="NAME", type=_backends, help=f"the backend {unless}")
    add("--world-host", metavar="NAME", type=_hosts, help=f"the host {unless}")
    add(
        "--world-schedules", metavar="N", type=_count, help="run each test under N interleavings of its ranks"
    )
    add("--world-schedule", metavar="K", type=int, help="run each test under that one interleaving")
    timeout = f"seconds that a test's ranks may take, or 0 for no limit (default {DEFAULT_TIMEOUT_SECONDS})"
    add("--world-timeout", metavar="SECONDS", type=_seconds, help=timeout)
    parser.addini("world_timeout", timeout, default=str(DEFAULT_TIMEOUT_SECONDS))


def default_timeout(config: pytest.Config) -> float | None:
    given = config.option.world_timeout
    try:
        return (_seconds(config.getini("world_timeout")) if given is None else given) or None
    except (argparse.ArgumentTypeError, TypeError) as error:
        raise pytest.UsageError(f"world_timeout: {error}") from None


def _names(kind: str, text: str, choices: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(text.lower().replace(",", " ").split())) or [text]
    for name in names:
        if name not in choices:
            raise argparse.ArgumentTypeError(f"unknown {kind} {name!r}; the {kind}s are {', '.join(choices)}")
    return names


def _backends(text: str) -> list[str]:
    from pgworld.collectives.backend import backend_names

    return _names("backend", text, backend_names())


def _hosts(text: str) -> list[str]:
    return _names("host", text, HOSTS)


def _number(read: Callable[[str], float], least: int, what: str, text: str) -> float:
    try:
        if read(text) >= least:
            return read(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected {what}, not {text!r}")


_count = functools.partial(_number, int, 1, "a whole number of at least 1")
_seconds = functools.partial(_number, float, 0, "a number of seconds, or 0 for no limit")
