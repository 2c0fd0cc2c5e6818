"""One call in a fresh world."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeVar

from pgworld.errors import UnsupportedError
from pgworld.failures import exiting_as_a_process
from pgworld.per_rank import PerRank
from pgworld.world import World

T = TypeVar("T")


def run(
    function: Callable[..., T], /, *args: Any, world_size: int | EllipsisType = ..., **options: Any
) -> PerRank[T]:
    """Call `function(*args)` on every rank of a fresh world, and return the results in rank order."""
    with World(world_size, **options) as world:
        return world.run(function, *args)


def spawn(
    fn: Callable[..., T],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    **options: Any,
) -> PerRank[T | None]:
    """Stands in for `torch.multiprocessing.spawn`: calls `fn(rank, *args)` on `nprocs` ranks."""
    if not join:
        raise UnsupportedError(
            "ranks run only while their caller waits, so join=False has no meaning; use a World"
        )
    return run(_call_with_rank, fn, *args, world_size=nprocs, **options)


def _call_with_rank(function: Callable[..., T], *args: Any) -> T | None:
    import torch.distributed as dist

    with exiting_as_a_process():
        return function(dist.get_rank(), *args)
    return None
