"""torchrun's flags: which mean nothing on one machine, and why the others are refused."""

import argparse
import os

from pgworld.errors import UsageError
from pgworld.flags import spellings

_IGNORED = (
    *("rdzv-backend", "rdzv-endpoint", "rdzv-conf", "local-addr", "monitor-interval", "start-method"),
    *("event-log-handler", "signals-to-handle", "shutdown-timeout", "exit-barrier-timeout"),
)
_VARIABLES = {
    "master-addr": "MASTER_ADDR",
    "master-port": "MASTER_PORT",
    "role": "ROLE_NAME",
    "rdzv-id": "TORCHELASTIC_RUN_ID",
}
_ONE_MACHINE = "pgworld run uses one machine. For several, start the script with torchrun itself"
_NO_FILES = "pgworld run writes no log files. Redirect its output, which is prefixed by rank"
# Each has the values that are harmless, and the reason for refusing any other.
_LIMITED = {
    "nnodes": (("1", "1:1"), _ONE_MACHINE),
    "node-rank": (("0",), _ONE_MACHINE),
    "max-restarts": (("0",), "pgworld run does not restart a script that fails"),
    "redirects": (("0",), _NO_FILES),
    "log-dir": ((), _NO_FILES),
    "logs-specs": ((), _NO_FILES),
    "duplicate-stdout-filters": ((), _NO_FILES),
    "duplicate-stderr-filters": ((), _NO_FILES),
    "log-line-prefix-template": ((), "the prefix is always the rank"),
    "print-completion": ((), "that is for torchrun's own shell completion"),
    "numa-binding": ((), "ranks share one process, so they cannot be bound to NUMA nodes one by one"),
}
_REFUSED_SWITCHES = {
    "no-python": "ranks are threads of one Python process, so they can run only Python scripts and modules",
    "virtual-local-rank": "ranks share one process, so they all see the same GPUs",
}


def add_torchrun_flags(parser: argparse.ArgumentParser) -> None:
    short = {"redirects": ["-r"], "tee": ["-t"]}
    # --tee asks for output on the console with the rank in front, which is how it always is.
    for name in (*_IGNORED, *_VARIABLES, *_LIMITED, "tee"):
        parser.add_argument(*short.get(name, []), *spellings(name), dest=name, help=argparse.SUPPRESS)
    for name in ("standalone", "run-path", *_REFUSED_SWITCHES):
        parser.add_argument(*spellings(name), dest=name, action="store_true", help=argparse.SUPPRESS)


def check_torchrun_flags(arguments: argparse.Namespace) -> dict[str, str]:
    """Returns the environment variables that the flags set."""
    given = vars(arguments)
    for name, (harmless, reason) in _LIMITED.items():
        if given[name] is not None and given[name].strip() not in harmless:
            raise UsageError(f"--{name} {given[name]} is not supported: {reason}")
    for name, reason in _REFUSED_SWITCHES.items():
        if given[name]:
            raise UsageError(f"--{name} is not supported: {reason}")
    return {variable: given[name] for name, variable in _VARIABLES.items() if given[name] is not None}


def count_ranks(value: str) -> int:
    word = value.strip().lower()
    if word in ("auto", "cpu", "gpu"):
        import torch

        gpus = 0 if word == "cpu" else torch.cuda.device_count()
        if word == "gpu" and not gpus:
            raise UsageError("--nproc-per-node gpu found no GPU; give a number instead")
        return gpus or os.cpu_count() or 1
    try:
        return int(word)
    except ValueError:
        raise UsageError(f"--nproc-per-node takes a number, or auto, cpu or gpu, not {value!r}") from None
