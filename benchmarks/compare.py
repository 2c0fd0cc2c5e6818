"""Times one workload under pgworld and its peers."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import launchers
from benchmarks.harness import Row

MOST_PROCESSES = 32


def compare(
    title: str,
    make: Callable[[], Any],
    ranks: int,
    steps: int,
    target: float = 1,
    *,
    floor: bool = False,
    threaded: bool = True,
    repeats: int = 5,
) -> Row:
    """pgworld runs with its defaults. The threaded group and the floor get the better of two thread counts.

    Contenders alternate, and each keeps its better round, so that a slow spell does not fall on one alone.
    """
    timed = partial(launchers.seconds_per_step, make, steps, repeats)
    times: dict[str, list[float]] = {}
    for threads in (1, os.cpu_count() or 1):
        contenders = {
            "pgworld": launchers.on_pgworld,
            "Threaded group": threaded and partial(launchers.on_threaded_group, threads=threads),
            "Gloo processes": ranks <= MOST_PROCESSES and launchers.on_gloo_processes,
            "Floor": floor and partial(launchers.on_fake_group, threads=threads),
        }
        for name, launch in contenders.items():
            if launch:
                times.setdefault(name, []).append(launch(timed, ranks))
    best = {name: min(seconds) for name, seconds in times.items()}
    context = {"Floor": best.pop("Floor") * ranks} if floor else {}
    return Row(title, ranks, best.pop("pgworld"), best, target, context)
