"""Makes torch's `_World` singleton answer for the rank that the calling thread belongs to."""

import inspect
import sys
import threading
from typing import Any

from pgworld.patching import Patches, find

_C10D = "torch.distributed.distributed_c10d"
_WORLD = find(f"{_C10D}:_World")
_FIELDS = [name for name, field in vars(_WORLD).items() if isinstance(field, property)]
_DERIVED = "pg_config_info"


class RankWorld:
    """One rank's process groups: what `torch.distributed.distributed_c10d._world` holds in a process.

    It has an attribute for each property of torch's `_World`, whichever the release. To watch or change
    how groups are recorded, pass a subclass as the `rank_world` option.
    """

    default_pg: Any
    group_count: int
    pg_map: dict[Any, tuple[str, Any]]
    pg_names: dict[Any, str]
    pg_group_ranks: dict[Any, dict[int, int]]
    pg_backend_config: dict[Any, str]
    pg_to_tag: dict[Any, str]
    tags_to_pg: dict[str, list[Any]]
    pg_coalesce_state: dict[Any, list[Any]]

    def __init__(self, rank: int) -> None:
        self.rank = rank
        for name, kind in _EMPTY.items():
            setattr(self, name, kind())

    @property
    def pg_config_info(self) -> list[dict[str, Any]]:
        return vars(_WORLD)[_DERIVED].fget(self)


_EMPTY = {name: type(getattr(_WORLD(), name)) for name in _FIELDS if name != _DERIVED}


class _Local(threading.local):
    world: Any = None
    imports_for_all = 0
    """How many imports of modules that all ranks share are under way on this thread."""


local = _Local()


def _forward(name: str) -> property:
    def get(_: Any) -> Any:
        return getattr(local.world, name)

    def put(_: Any, value: Any) -> None:
        setattr(local.world, name, value)

    return property(get, put)


_ThreadLocalWorld = type("ThreadLocalWorld", (_WORLD,), {name: _forward(name) for name in _FIELDS})


def _default_group(_: type) -> Any:
    """`dist.group.WORLD`. A shared module that kept it, as a default argument, would keep one rank's."""
    if local.imports_for_all and not sys._getframe(1).f_code.co_flags & inspect.CO_OPTIMIZED:
        return None  # As before `init_process_group`. To torch, that means the caller's default group.
    return local.world.default_pg


def install(patches: Patches) -> None:
    # The object stays the same, because some modules import it by name.
    singleton = find(f"{_C10D}:_world")
    process_world = object.__new__(type(singleton))
    process_world.__dict__ = singleton.__dict__
    _Local.world = process_world
    singleton.__class__ = _ThreadLocalWorld
    patches.on_undo(lambda: setattr(singleton, "__class__", type(process_world)))
    patches.set(
        find(f"{_C10D}:_WorldMeta"), "WORLD", find(f"{_C10D}:_WorldMeta.WORLD").getter(_default_group)
    )


set_registry_per_thread = find("torch._C._distributed_c10d:_set_thread_isolation_mode")
clear_registry = find("torch._C._distributed_c10d:_unregister_all_process_groups")
_register = find("torch._C._distributed_c10d:_register_process_group")


def enter_group(world: Any, group: Any, name: str, ranks: dict[int, int], tag: str | None) -> None:
    """Record a group's name, ranks and tag in a `_World`, as torch does for those that it makes."""
    group._set_group_name(name)
    world.pg_names[group], world.pg_group_ranks[group] = name, ranks
    world.pg_to_tag[group] = key = f"user:{tag}" if tag else f"ptd:{name}"
    for each in [key] if tag else ["", key]:
        world.tags_to_pg.setdefault(each, []).append(group)


def fill_registry() -> None:
    """Functional collectives find groups by name in C++, where each of a rank's threads has its own table."""
    clear_registry()
    for group, name in local.world.pg_names.items():
        _register(name, group)
