"""Costs that should not grow. A row's peer is its own baseline, so a target of 0.5x means "at most twice"."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks import launchers
from benchmarks.harness import Row, median_seconds
from benchmarks.workloads import collective, training

_IMPORT = "import torch, time; t = time.time(); import pgworld; pgworld.World; print(time.time() - t)"
_SMALL_WORK = "from benchmarks.suites.scaling import small_work; small_work()"


def _for_each_rank(work: str, seconds: Callable[[int], float]) -> Row:
    return Row(
        f"{work}, for each rank (baseline: 16 ranks)",
        1024,
        seconds(1024) / 1024,
        {"Baseline": seconds(16) / 16},
        0.5,
    )


def _barrier(ranks: int) -> float:
    return launchers.on_pgworld(
        partial(launchers.seconds_per_step, partial(collective, "barrier", 4), 4096 // ranks), ranks
    )


def _dtensor_operation() -> float:
    tensor = distribute_tensor(
        torch.ones(8, 8), init_device_mesh("cpu", (4,)), [Shard(0)], src_data_rank=None
    )
    return median_seconds(lambda: [tensor + tensor for _ in range(500)], 21) / 500


def small_work() -> None:
    """Once told to start, prints how long a mix of hand-overs and small steps took."""

    def once() -> None:
        for make, steps in ((partial(collective, "all_reduce", 4), 500), (partial(training, "FSDP2"), 8)):
            launchers.on_pgworld(partial(launchers.seconds_per_step, make, steps), 4)

    once()
    input("ready\n")
    start = time.perf_counter()
    once()
    print(time.perf_counter() - start)


def _at_once(copies: int) -> float:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-Wignore", "-c", _SMALL_WORK], **pipes) for _ in range(copies)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return max(float(process.communicate()[0]) for process in processes)


def rows() -> Iterator[Row]:
    yield _for_each_rank("A barrier", _barrier)
    yield _for_each_rank(
        "Starting a world", lambda n: median_seconds(partial(launchers.on_pgworld, dist.barrier, n))
    )
    inside, plain = (
        min(launch(_dtensor_operation, 4) for _ in range(3))
        for launch in (launchers.on_pgworld, launchers.on_fake_group)
    )
    yield Row("A DTensor operation (baseline: a plain process)", 4, inside, {"Baseline": plain}, 0.95)
    yield Row("Two copies at once (baseline: one)", 4, _at_once(2), {"Baseline": _at_once(1)}, 0.4)
    imported = min(float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(3))
    yield Row("import pgworld after torch (baseline: the limit)", 0, imported, {"Baseline": 0.05}, 1)
