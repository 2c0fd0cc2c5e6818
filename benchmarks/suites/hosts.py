"""Process worlds against torch's own launchers: how soon they start, and what a training step costs."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import pgworld
from benchmarks.harness import Row

RANKS = 4
_STEPS = {"DDP": 20, "FSDP2": 4}
_ROUNDS = 2
_TORCHRUN = [
    *("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


def rows() -> Iterator[Row]:
    """A start lasts from the call, with torch imported, until ranks have made one all_reduce and ended."""
    starts = [(_measure("spawn"), *_measure("worlds")) for _ in range(3)]
    spawn, first, later = map(statistics.median, zip(*starts))
    yield Row("First process world", RANKS, first, {"mp.spawn": spawn}, target=2)
    yield Row("Later process worlds", RANKS, later, {"mp.spawn": spawn}, target=20)

    # Runs alternate and the best of each counts, since one job's placement on the cores can be unlucky.
    bare, joined, forked = zip(*(_step_times() for _ in range(_ROUNDS)))
    for host, times in (("processes", forked), ("torchrun", joined)):
        for name in _STEPS:
            ours, theirs = (min(each[name] for each in side) for side in (times, bare))
            yield Row(f"{name} step, host={host}", RANKS, ours, {"torchrun": theirs}, target=0.91)


def _step_times() -> tuple[Any, ...]:
    return *_measure("torchrun", _TORCHRUN), pgworld.run(_steps, world_size=RANKS, host="processes")[0]


def _measure(role: str, launcher: list[str] | None = None) -> Any:
    """In a fresh interpreter."""
    command = [sys.executable, *(launcher or []), "-m", "benchmarks.suites.hosts", role]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


def _steps() -> dict[str, float]:
    from benchmarks import launchers, workloads

    return {
        name: launchers.seconds_per_step(partial(workloads.training, name), steps)
        for name, steps in _STEPS.items()
    }


def _one_all_reduce() -> None:
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == RANKS


def _spawned(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    _one_all_reduce()
    dist.destroy_process_group()


def _seconds(action: Any, *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - start


def _main(role: str) -> None:
    if role == "spawn":
        with tempfile.TemporaryDirectory() as folder:
            print(_seconds(torch.multiprocessing.spawn, _spawned, (folder,), RANKS))
    elif role == "worlds":
        times = [_seconds(lambda: pgworld.run(_one_all_reduce, host="processes")) for _ in range(6)]
        print([times[0], statistics.median(times[1:])])
    else:
        dist.init_process_group("gloo")
        before = _steps()
        joined = pgworld.run(_steps, host="torchrun")[0]
        bare = {name: min(seconds, before[name]) for name, seconds in _steps().items()}
        if dist.get_rank() == 0:
            print(json.dumps([bare, joined]))
        dist.destroy_process_group()


if __name__ == "__main__":
    _main(sys.argv[1])
