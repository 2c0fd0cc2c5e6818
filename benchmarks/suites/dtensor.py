"""DTensor work, beside LocalTensorMode, which runs the Python code once for all ranks."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from benchmarks import launchers
from benchmarks.compare import compare
from benchmarks.harness import Row


def layers(width: int) -> Callable[[], object]:
    """A column-parallel and a row-parallel product, and the sum of the parts."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x, up, down = (
        distribute_tensor(torch.ones(width, width), mesh, [p]) for p in (Replicate(), Shard(1), Shard(0))
    )
    return lambda: ((x @ up).relu() @ down).full_tensor()


def _in_local_tensor_mode(function: Callable[[], float]) -> float:
    from torch.distributed._local_tensor import LocalTensorMode

    with LocalTensorMode(dist.get_world_size()):
        return function()


def rows() -> Iterator[Row]:
    for width, ranks, steps in ((64, 4, 30), (64, 32, 4), (1024, 4, 1)):
        make = partial(layers, width)
        row = compare(f"Two sharded products of width {width}", make, ranks, steps)
        timed = partial(_in_local_tensor_mode, partial(launchers.seconds_per_step, make, steps))
        row.peers["LocalTensorMode"] = min(
            launchers.on_fake_group(timed, ranks, threads) for threads in (1, 2)
        )
        yield row
