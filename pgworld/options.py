"""A world's options, checked once for every entry point."""

import dataclasses
import math
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pgworld.errors import UsageError
from pgworld.faults import Fault
from pgworld.rank_sets import read_ranks

MOST_RUNNING_RANKS = 4096
MOST_RANKS = 1 << 20
HOSTS = ("threads", "processes", "torchrun")
DEFAULT_SIZE = 4
DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Options:
    """`docs/api.md` describes each. Make one with `Options.parse`."""

    world_size: int
    backend: Any = None
    host: Any = "threads"
    device: str = "cpu"
    seed: int = 0
    schedule: int | None = None
    strict: bool = False
    ranks: tuple[int, ...] | None = None
    private_modules: tuple[str, ...] = ()
    timeout: float | None = None
    threads: int | None = None
    faults: tuple[Fault, ...] = ()
    trace_limit: int = 100_000
    trace_data: bool = False
    rank_world: Callable[[int], Any] | None = None

    @classmethod
    def parse(cls, world_size: Any, **given: Any) -> "Options":
        for name in given:
            if name not in OPTION_NAMES:
                raise UsageError.unknown("option", name, OPTION_NAMES)
        world_size = _size_on(read_host(given.get("host")), world_size)
        if not _is_integer(world_size) or world_size < 1:
            raise UsageError(
                f"the world size must be an integer from 1 to {MOST_RUNNING_RANKS:,}, not {world_size!r}"
            )
        size = int(world_size)
        if size > MOST_RANKS or (size > MOST_RUNNING_RANKS and given.get("ranks") is None):
            raise _too_many(size)
        tidy = {name: _READERS[name](value, size) for name, value in given.items() if value is not None}
        options = cls(size, **tidy)
        if len(options.running_ranks) > MOST_RUNNING_RANKS:
            raise _too_many(len(options.running_ranks))
        if len(options.running_ranks) < size and options.backend_name != "fake":
            raise UsageError("`ranks` leaves some ranks out, which only backend='fake' can stand in for")
        return options

    @property
    def running_ranks(self) -> Sequence[int]:
        return range(self.world_size) if self.ranks is None else self.ranks

    @property
    def host_name(self) -> str:
        return self.host if isinstance(self.host, str) else "ipyparallel"

    @property
    def real_values(self) -> bool:
        return self.backend_name != "fake"

    @property
    def backend_name(self) -> str:
        if self.backend is None:
            between_processes = "nccl" if self.device == "cuda" else "gloo"
            return "memory" if self.host == "threads" else between_processes
        if isinstance(self.backend, str):
            return self.backend
        return self.backend.__name__.lower().removesuffix("backend")


def _too_many(count: int) -> UsageError:
    return UsageError(
        f"a world runs from 1 to {MOST_RUNNING_RANKS:,} ranks, not {count:,}. "
        f"To plan for up to {MOST_RANKS:,}, run only some of them: backend='fake', ranks=[0]."
    )


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _integer(name: str, least: float = -math.inf) -> Callable[[Any, int], int]:
    def read(value: Any, size: int) -> int:
        if not _is_integer(value) or value < least:
            bound = "" if least == -math.inf else f" of at least {least}"
            raise UsageError(f"{name} must be an integer{bound}, not {value!r}")
        return int(value)

    return read


def _choice(name: str, value: Any, choices: Sequence[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise UsageError.unknown(name, word, choices)
    return word


def read_host(value: Any) -> Any:
    if isinstance(value, getattr(sys.modules.get("ipyparallel"), "Client", ())):
        return value
    if (word := str(value or "threads").strip().lower()) not in HOSTS:
        raise UsageError(
            f"unknown host {value!r}; the hosts are {', '.join(HOSTS)}, or an ipyparallel Client"
        )
    return word


def _size_on(host: Any, asked: Any) -> Any:
    """Left out (`...`), the size is that of the job or the cluster. torchrun's stands in any case."""
    if host == "torchrun":
        if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR") if name not in os.environ]:
            raise UsageError(
                f"host='torchrun' needs a script that torchrun started, and {missing[0]} is not set. "
                "Run `torchrun --nproc-per-node 4 script.py`, or use host='processes'."
            )
        size = int(os.environ["WORLD_SIZE"])
        if asked not in (..., size):
            warnings.warn(f"the world has the job's {size} ranks, not {asked!r}", stacklevel=4)
        return size
    if asked is not ...:
        return asked
    return DEFAULT_SIZE if isinstance(host, str) else max(len(host.ids), 1)


def _backend(value: Any, size: int) -> Any:
    from pgworld.collectives.backend import Backend, load_backend

    if isinstance(value, type) and issubclass(value, Backend):
        return value
    load_backend(name := str(value).strip().lower())
    return name


def _flag(name: str) -> Callable[[Any, int], bool]:
    def read(value: Any, size: int) -> bool:
        if value not in (True, False):
            raise UsageError(f"{name} must be True or False, not {value!r}")
        return bool(value)

    return read


def _private_modules(value: Any, size: int) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    names = tuple(value) if isinstance(value, Iterable) else (value,)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"private_modules takes the names that packages are imported by, not {name!r}")
        if name.partition(".")[0] in ("torch", "numpy", "pgworld"):
            raise UsageError(f"{name} cannot be imported once for each rank; use pgworld.own for its state")
    return names


def _timeout(value: Any, size: int) -> float:
    seconds = value.total_seconds() if hasattr(value, "total_seconds") else value
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise UsageError(f"timeout must be a positive number of seconds, or None, not {value!r}")
    return float(seconds)


def read_faults(value: Any, size: int) -> tuple[Fault, ...]:
    faults = tuple(value) if isinstance(value, list | tuple) else (value,)
    for fault in faults:
        if not isinstance(fault, Fault):
            raise UsageError(f"faults takes pgworld.Fail and pgworld.Delay objects, not {fault!r}")
        read_ranks([fault.rank], size)
    return faults


def _rank_world(value: Any, size: int) -> Any:
    if not callable(value):
        raise UsageError(f"rank_world must be a subclass of pgworld.RankWorld, not {value!r}")
    return value


_READERS: dict[str, Callable[[Any, int], Any]] = {
    "backend": _backend,
    "host": lambda value, size: read_host(value),
    "device": lambda value, size: _choice("device", value, DEVICES),
    "seed": _integer("seed"),
    "schedule": _integer("schedule"),
    "strict": _flag("strict"),
    "trace_data": _flag("trace_data"),
    "ranks": lambda value, size: tuple(read_ranks(value, size)),
    "private_modules": _private_modules,
    "timeout": _timeout,
    "threads": _integer("threads", 1),
    "faults": read_faults,
    "trace_limit": _integer("trace_limit", 0),
    "rank_world": _rank_world,
}
OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))[1:]
