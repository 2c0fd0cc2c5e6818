"""A world's options as command-line flags, for the shell and for magics."""

import argparse
from typing import Any

_FLAGS: dict[str, dict[str, Any]] = {
    "backend": {
        "metavar": "NAME",
        "help": "what moves the bytes: memory, fake, gloo, nccl, ucc, or a plug-in",
    },
    "host": {"metavar": "NAME", "help": "where ranks live: threads (the default), processes or torchrun"},
    "device": {"metavar": "TYPE", "help": "cpu (the default) or cuda"},
    "seed": {"type": int, "metavar": "N", "help": "seeds every rank's own random streams (default 0)"},
    "schedule": {"type": int, "metavar": "N", "help": "picks one legal interleaving (default: rank order)"},
    "strict": {"action": "store_true", "help": "add slower checks, and refuse what NCCL would not run"},
    "ranks": {"metavar": "LIST", "help": "with --backend fake: the ranks that really run, such as 0,4095"},
    "private_modules": {"metavar": "LIST", "help": "installed packages that each rank imports for itself"},
    "timeout": {"type": float, "metavar": "SECONDS", "help": "how long one run may take"},
    "threads": {"type": int, "metavar": "N", "help": "intra-op threads for each rank (default: by size)"},
    "trace_limit": {"type": int, "metavar": "N", "help": "how many records the trace keeps"},
    "trace_data": {"action": "store_true", "help": "keep copies of small tensors in the trace"},
}


def spellings(name: str) -> list[str]:
    """`--a-b` and `--a_b`."""
    return list(dict.fromkeys(f"--{name.replace(old, new)}" for old, new in ("_-", "-_")))


def add_world_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options of the world")
    for name, settings in _FLAGS.items():
        group.add_argument(*spellings(name), dest=name, default=None, **settings)


def world_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, as keywords for `World`."""
    return {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
