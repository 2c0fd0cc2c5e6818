"""Many ranks of `torch.distributed` in one process.

Importing this package does not import torch; starting a world does. PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING, Any

from pgworld.errors import (
    BackendUnavailableError,
    CallReport,
    CollectiveError,
    DeadlockError,
    DivergenceError,
    Error,
    InjectedFault,
    MismatchError,
    PortabilityError,
    RaceError,
    RankExitError,
    RunTimeoutError,
    UnsupportedError,
    UsageError,
)
from pgworld.faults import Delay, Fail
from pgworld.per_rank import PerRank

if TYPE_CHECKING:
    from pgworld.collectives.backend import Backend, Communicator
    from pgworld.collectives.replicas import assert_replicated
    from pgworld.isolation.extending import own
    from pgworld.isolation.torch_world import RankWorld
    from pgworld.launch import run, spawn
    from pgworld.measuring.marking import tracing
    from pgworld.measuring.memory_tracker import track_memory
    from pgworld.options import Options
    from pgworld.pictures import Picture, show
    from pgworld.trace import Trace
    from pgworld.trace.memory import Memory
    from pgworld.world import World

__version__ = "0.1.0"
_LAZY = {
    "Backend": "collectives.backend",
    "Communicator": "collectives.backend",
    "Options": "options",
    "RankWorld": "isolation.torch_world",
    "World": "world",
    "assert_replicated": "collectives.replicas",
    "own": "isolation.extending",
    "run": "launch",
    "Memory": "trace.memory",
    "Picture": "pictures",
    "tracing": "measuring.marking",
    "track_memory": "measuring.memory_tracker",
    "show": "pictures",
    "Trace": "trace",
    "spawn": "launch",
}
__all__ = [
    "Backend",
    "BackendUnavailableError",
    "CallReport",
    "CollectiveError",
    "Communicator",
    "DeadlockError",
    "Delay",
    "DivergenceError",
    "Error",
    "Fail",
    "InjectedFault",
    "Memory",
    "MismatchError",
    "Options",
    "PerRank",
    "Picture",
    "PortabilityError",
    "RaceError",
    "RankExitError",
    "RankWorld",
    "RunTimeoutError",
    "Trace",
    "UnsupportedError",
    "UsageError",
    "World",
    "assert_replicated",
    "own",
    "run",
    "show",
    "spawn",
    "tracing",
    "track_memory",
]


def __getattr__(name: str) -> Any:
    if name in ("conformance", "testing"):
        return importlib.import_module(f"pgworld.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'pgworld' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"pgworld.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext pgworld`."""
    importlib.import_module("pgworld.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module("pgworld.notebook").unload(shell)
