"""Reads what follows a magic's name."""

import argparse
import re
import shlex
from collections.abc import Mapping
from typing import Any, NoReturn

from pgworld.errors import UsageError
from pgworld.flags import add_world_flags, world_options
from pgworld.options import HOSTS
from pgworld.rank_sets import read_ranks


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Write it as in `%world 4 --backend gloo`; `%world?` lists the options.")


_parser = _Parser("%world", usage=argparse.SUPPRESS, add_help=False)
add_world_flags(_parser)


def describe_world_flags() -> str:
    return _parser.format_help()


def without_comment(line: str) -> str:
    return line.partition("#")[0].strip()


def read_world(line: str, variables: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """The size and the options in `%world 4 --backend gloo`."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        _parser.error(str(error).lower())
    arguments, rest = _parser.parse_known_args(words)
    if flags := [word for word in rest if re.match(r"-\D", word)]:
        _parser.error(f"unknown flag {flags[0]}")
    if len(rest) != 1 or not re.fullmatch(r"[+-]?\d{1,18}", rest[0]):
        _parser.error("%world takes the number of ranks" + (f", not {' '.join(rest)!r}" if rest else ""))
    options = world_options(arguments)
    host = options.get("host", "threads")
    if host in variables and host not in HOSTS:
        options["host"] = variables[host]
    return int(rest[0]), options


def read_targets(line: str, world_size: int) -> list[int] | None:
    """The ranks in `%%ranks 0,2`, or None for all. ipyparallel's `--targets 0,2` means the same."""
    text = re.sub(r"^(--targets|-t)\b[\s=]*(?=\S)", "", without_comment(line))
    if flag := re.search(r"(?<!\S)--?[^\W\d]\S*", text):
        raise UsageError(f"unknown flag {flag[0]}: %%ranks takes only ranks, written as 1, 0,2, 0-2 or ::2")
    return read_ranks(text, world_size) if text else None
