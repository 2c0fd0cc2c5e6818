"""Collectives, training steps and start-up, against torch's threaded group and Gloo processes."""

from collections.abc import Iterator
from functools import partial

import torch.distributed as dist

from benchmarks import launchers
from benchmarks.compare import compare
from benchmarks.harness import Row, median_seconds
from benchmarks.workloads import collective, training

MIB = 1 << 20


def start_up(ranks: int) -> Row:
    seconds = {
        name: median_seconds(partial(launch, dist.barrier, ranks), repeats)
        for name, launch, repeats in (
            ("pgworld", launchers.on_pgworld, 15),
            ("Threaded group", launchers.on_threaded_group, 15),
            ("Gloo processes", launchers.on_gloo_processes, 1),
        )
    }
    return Row("Start a world, pass a barrier, close", ranks, seconds.pop("pgworld"), seconds, 2)


def rows() -> Iterator[Row]:
    yield compare("all_reduce, 4 B", partial(collective, "all_reduce", 4), 4, 300, 1)
    yield compare("all_reduce, 4 B", partial(collective, "all_reduce", 4), 32, 30, 2)
    yield compare("all_reduce, 16 MiB", partial(collective, "all_reduce", 16 * MIB), 4, 5, 6)
    yield compare("all_gather, 16 MiB", partial(collective, "all_gather", 16 * MIB), 4, 10, 1)
    yield compare("DDP step, small model", partial(training, "DDP"), 4, 20, 1.5, floor=True)
    yield compare("FSDP2 step, small model", partial(training, "FSDP2"), 4, 8, 1.7, floor=True)
    yield compare("FSDP2 step, small model", partial(training, "FSDP2"), 16, 2, 2.3, floor=True)
    yield compare(
        "Tensor-parallel step, small model", partial(training, "tensor-parallel"), 4, 8, 1.8, floor=True
    )
    large = partial(training, "FSDP2", width=512, batch=256)
    yield compare("FSDP2 step, 8M parameters", large, 4, 1, 1, floor=True)
    yield start_up(32)
