"""Checks a backend: every collective in many forms against plain tensor arithmetic, recovery and closing.

Call `check_backend("mine")`, or for one pytest test to each collective, subclass `BackendSuite`.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from pgworld.conformance.scenes import Scene
from pgworld.conformance.table import COLLECTIVES
from pgworld.errors import MismatchError
from pgworld.world import World

__all__ = [
    "COLLECTIVES",
    "BackendSuite",
    "check_backend",
    "check_closing",
    "check_collective",
    "check_recovery",
]
WORLD_SIZES = (1, 3, 4)


def _try_forms(name: str, world_size: int, device: str, real: bool) -> int:
    collective, rank = COLLECTIVES[name], dist.get_rank()
    if dist.get_world_size() != world_size:
        raise AssertionError(f"the world has {dist.get_world_size()} ranks, not {world_size}")
    # Without rank 0, a member's place in the group is not its global rank.
    members = list(range(world_size))[-max(world_size - 1, 1) :]
    subgroup = dist.new_group(members)
    forms = [form for form in collective.forms if rank in members or not form.subgroup]
    for form in forms:
        group = subgroup if form.subgroup else dist.group.WORLD
        before = group._get_sequence_number_for_group()
        try:
            with torch.inference_mode(form.inference):
                scene = Scene(form, group, device, collective.reduces)
                scene.judge(collective.perform(scene), real)
            if (rise := group._get_sequence_number_for_group() - before) != collective.counted:
                raise AssertionError(f"the sequence number rose by {rise}")
        except Exception as error:
            raise AssertionError(f"{name} ({form}) on rank {rank} of {world_size}: {error}") from error
    if rank in members:
        dist.destroy_process_group(subgroup)
    return len(forms)


def check_collective(world: World, name: str) -> int:
    """Try one of `COLLECTIVES` in each of its forms. Returns how many those are."""
    return max(world.run(_try_forms, name, world.size, world.options.device, world.options.real_values))


def _one_rank_raises(device: str) -> None:
    tensor = torch.ones(4, device=device)
    if dist.get_rank() == 1:
        raise ZeroDivisionError
    dist.irecv(tensor.clone(), 1)
    dist.all_reduce(tensor)


def _sizes_differ(device: str) -> None:
    dist.all_reduce(torch.ones(4 + dist.get_rank(), device=device))


def _message_is_too_long(device: str) -> None:
    if (rank := dist.get_rank()) < 2:
        (dist.recv if rank else dist.send)(torch.ones(4 - rank, device=device), 1 - rank)


def check_recovery(world: World) -> None:
    """After each kind of failed run, the world still communicates. It must have two ranks or more."""
    failures: list[tuple[Callable[[str], None], type[Exception]]] = [
        (_one_rank_raises, ZeroDivisionError),
        (_sizes_differ, MismatchError),
        (_message_is_too_long, MismatchError),
    ]
    for program, expected in failures:
        with contextlib.suppress(expected):
            world.run(program, world.options.device)
            raise AssertionError(f"{program.__name__} did not raise {expected.__name__}")
        check_collective(world, "all_reduce_coalesced")
        check_collective(world, "send_recv")


def check_closing(backend: Any, **options: Any) -> None:
    """A closed world leaves no Python thread and no file descriptor."""

    def held_after_a_world() -> tuple[set[threading.Thread], int]:
        with World(2, backend=backend, **options) as world:
            check_collective(world, "all_reduce_coalesced")
        gc.collect()
        return set(threading.enumerate()), len(os.listdir("/dev/fd"))

    # A library may keep some for the life of the process, so the first world does not count.
    (threads, descriptors), (threads_now, descriptors_now) = held_after_a_world(), held_after_a_world()
    if threads_now - threads or descriptors_now > descriptors:
        left = sorted(thread.name for thread in threads_now - threads)
        raise AssertionError(
            f"closing left the threads {left} and {descriptors_now - descriptors} descriptors"
        )


def check_backend(backend: Any, world_sizes: Sequence[int] = WORLD_SIZES, **options: Any) -> int:
    """Run every check on a backend's name or class. Returns how many forms passed, or raises."""
    passed = 0
    for size in world_sizes:
        with World(size, backend=backend, **options) as world:
            passed += sum(check_collective(world, name) for name in COLLECTIVES)
            if size > 1:
                check_recovery(world)
    check_closing(backend, **options)
    return passed


class BackendSuite:
    """Subclass it under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[Any]
    world_sizes: ClassVar[Sequence[int]] = WORLD_SIZES
    options: ClassVar[dict[str, Any]] = {}

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "collective" in metafunc.fixturenames:
            metafunc.parametrize("collective", list(COLLECTIVES))

    def test_collective(self, collective: str) -> None:
        for size in self.world_sizes:
            with World(size, backend=self.backend, **self.options) as world:
                check_collective(world, collective)

    def test_recovery(self) -> None:
        with World(max(*self.world_sizes, 2), backend=self.backend, **self.options) as world:
            check_recovery(world)

    def test_closing(self) -> None:
        check_closing(self.backend, **self.options)
