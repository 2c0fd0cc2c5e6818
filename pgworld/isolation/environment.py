"""Each rank's `os.environ` and working directory.

Python's view of the variables is swapped at every hand-over. The C library's copy, which child processes
inherit, is slow to change, so it is brought up to date only before a child starts and when a run ends.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from pgworld.isolation.slots import Slot, Spread, fixed
from pgworld.patching import Patches
from pgworld.scheduler import current

_environ: Any = os.environ
_environb: Any = getattr(os, "environb", os.environ)
_RANK_NAMES = ("RANK", "LOCAL_RANK", "ROLE_RANK")
_ENCODED_RANK_NAMES = [_environ.encodekey(name) for name in _RANK_NAMES]
_exported: set[Any] = set()
"""Keys whose value in the C library may be some rank's."""


def launcher_variables(rank: int, size: int) -> dict[str, str]:
    """What torchrun sets for a worker on one machine."""
    variables = dict.fromkeys(_RANK_NAMES, str(rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size))
    return variables | {
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "MASTER_PORT": os.environ.get("MASTER_PORT", "29500"),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": "pgworld",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_ERROR_FILE": os.devnull,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


class _RankVariables(dict[Any, Any]):
    """The dict behind a rank's `os.environ`. It notes where it departs from the process's."""

    def __init__(self, inherited: dict[Any, Any]) -> None:
        super().__init__(inherited)
        self.changed: set[Any] = set()

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.changed.add(key)
        _exported.add(key)

    def __delitem__(self, key: Any) -> None:
        self.changed.add(key)
        _exported.add(key)
        super().__delitem__(key)

    def __copy__(self) -> dict[Any, Any]:
        return dict(self)


@functools.lru_cache(maxsize=1)
def _encoded(variables: tuple[tuple[str, str], ...]) -> dict[Any, Any]:
    return {_environ.encodekey(key): _environ.encodevalue(value) for key, value in variables}


def set_for_rank(rank: int, common: tuple[tuple[str, str], ...]) -> None:
    """`common` holds the launcher's variables for any one rank."""
    encoded = _encoded(common) | dict.fromkeys(_ENCODED_RANK_NAMES, _environ.encodevalue(str(rank)))
    _environ._data.update(encoded)
    _environ._data.changed.update(encoded)


def export() -> None:
    """Make the C library's environment agree with the installed `os.environ`."""
    variables = _environ._data
    own: set[Any] = getattr(variables, "changed", set())
    for key in _exported | own:
        if key in variables:
            os.putenv(key, variables[key])
        else:
            os.unsetenv(key)
    _exported.clear()
    _exported.update(own)


def working_directory() -> str | None:
    """None if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def change_directory(path: str | None) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.chdir(path or "")


def _before_child() -> None:
    if strand := current():
        strand.scheduler.cores.release(strand)
        export()


def _start_child(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _before_child()
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    if hasattr(os, "sched_getaffinity"):  # DataLoader asks how many workers it may start.
        patches.wrap("os:sched_getaffinity", _start_child)
    for path in ("os:system", "subprocess:Popen._execute_child", "multiprocessing.util:spawnv_passfds"):
        patches.wrap(path, _start_child)


def _write(variables: dict[Any, Any]) -> None:
    _environ._data = _environb._data = variables


os.register_at_fork(before=_before_child)
DECLARATION = fixed(Slot(partial(getattr, _environ, "_data"), _write, _RankVariables, Spread.RANKS))
