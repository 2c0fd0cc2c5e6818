"""All that the ranks of one world own, and the patches that every world needs."""

import collections
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import CodeType
from typing import Any

import torch

from pgworld.isolation import (
    compiled_autograd,
    compiling,
    cuda,
    custom_ops,
    environment,
    forward_ad,
    generators,
    imports,
    intra_op,
    lifecycle,
    loggers,
    mesh,
    mocks,
    native,
    output,
    profiling,
    repairs,
    switches,
    torch_world,
)
from pgworld.isolation.bindings import Bindings
from pgworld.isolation.namespace import Namespace
from pgworld.isolation.rank import RankState, current_state
from pgworld.isolation.slots import Declaration, Slot
from pgworld.isolation.swapping import Swapper
from pgworld.isolation.table import ON_USE, TABLE
from pgworld.options import Options
from pgworld.patching import Patches, is_imported


def install(patches: Patches) -> None:
    for function, route in _ON_USE_ROUTES.items():
        patches.wrap_once_imported(function, route)
    of_python = (environment, imports, lifecycle, loggers, mocks, output)
    of_torch = (torch_world, mesh, custom_ops, profiling, intra_op, repairs, switches, forward_ad)
    for kind in (*of_python, *of_torch, compiling, compiled_autograd):
        kind.install(patches)


def _claim_first(rows: list[Declaration], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if state := current_state():
        for slot in filter(None, map(Declaration.resolve, rows)):
            state.isolation.claim_slot(slot)
    return original(*args, **kwargs)


_ON_USE_ROUTES = {function: partial(_claim_first, rows) for function, rows in ON_USE.items()}


class Isolation:
    """Made, prepared and closed by the caller's thread, which has the floor."""

    def __init__(self, options: Options, patches: Patches, namespace: dict[str, Any] | None = None) -> None:
        self._options, self._patches = options, patches
        make_world = options.rank_world or torch_world.RankWorld
        self.ranks = [RankState(self, rank, make_world(rank)) for rank in options.running_ranks]
        self.process_threads = torch.get_num_threads()
        self.automatic_threads = options.threads is None
        self.keeps_freed_memory = False
        self.sink: Callable[[int, str, str], None] | None = None
        self.at_close: list[Callable[[], None]] = []
        self.parallel_models: dict[int, weakref.WeakValueDictionary[int, Any]] = collections.defaultdict(
            weakref.WeakValueDictionary
        )
        """By rank and id: those that a failed run may leave in the middle of a step."""
        self.compiled: set[CodeType] = set()
        self.swapper = Swapper([rank.values for rank in self.ranks])
        self.gpus = cuda.gpus_for(options, patches)
        if self.gpus:
            self.swapper.add(*self.gpus.slots())
        self._variables = tuple(environment.launcher_variables(0, options.world_size).items())
        self._claimed: set[Hashable] = set()
        self._declared = 0
        self._unresolved: list[Declaration] = []
        self.catch_up()
        self.imports = imports.Imports(self, options.private_modules)
        self.namespace = Namespace(self, options.world_size, namespace)
        self.bindings = Bindings(self)
        if namespace is not None:
            self.namespace.open()
        for rank in self.ranks:
            rank.intra_op_threads = options.threads or 1
        self._after_last_run = self.swapper.snapshot()

    def catch_up(self) -> None:
        """Take on the rows of the table, and the patches, whose modules have been imported by now."""
        self._unresolved += TABLE[self._declared :]
        self._declared = len(TABLE)
        present = {module for module in {row.module for row in self._unresolved} if is_imported(module)}
        if present:
            due = [row for row in self._unresolved if row.module in present]
            self._unresolved = [row for row in self._unresolved if row.module not in present]
            self.swapper.add(*filter(None, (row.resolve() for row in due)))
        self._patches.catch_up()

    def claim(self, key: Hashable, make: Callable[[], Iterable[Slot]]) -> None:
        """Start swapping more slots, unless that was done under the same key."""
        if key not in self._claimed:
            self._claimed.add(key)
            self.swapper.add(*make())

    def claim_slot(self, slot: Slot) -> None:
        self.claim(slot, lambda: [slot])

    def install(self, rank: RankState | None) -> None:
        if rank is None:
            self.swapper.install(self.swapper.process)
            torch_world.set_registry_per_thread(False)
            torch.set_num_threads(self.process_threads)
            environment.export()
        else:
            if self.swapper.installed is self.swapper.process:
                torch_world.set_registry_per_thread(True)
            self.swapper.install(rank.values)
            if self.gpus:
                self.gpus.hand_over(rank.rank)

    def before_run(self) -> None:
        self.swapper.spread(self._after_last_run)
        self.process_threads = torch.get_num_threads()
        native.dismiss_callers_team()
        self.catch_up()

    def after_run(self) -> None:
        if self.gpus:
            self.gpus.drain()
        self._after_last_run = self.swapper.snapshot()

    def start_rank(self, rank: RankState) -> None:
        """On the rank's thread, before its first job."""
        generators.seed_rank(self._options.seed, rank.rank)
        if self.gpus:
            self.gpus.seed()
        environment.set_for_rank(rank.rank, self._variables)

    def start_job(self, rank: RankState) -> None:
        if self.gpus:
            self.gpus.drain()
        if rank.repairs_due is not None:
            repairs.repair(list(self.parallel_models[rank.rank].values()), rank.repairs_due)
            rank.repairs_due = None
        if self.bindings.largest_bytes >= intra_op.LARGE_BYTES:
            intra_op.widen(rank)

    def after_failure(self) -> None:
        worlds = [rank.torch_world for rank in self.ranks]
        count = max(world.group_count for world in worlds)
        for world in worlds:
            world.group_count = count if world.default_pg is not None else 0
            world.pg_coalesce_state.clear()
        models = (model for own in self.parallel_models.values() for model in own.values())
        broken = repairs.broken_groups(map(repairs.stage_of, models))
        for rank in self.ranks:
            rank.repairs_due = broken | (rank.repairs_due or set())

    def stop_swapping(self) -> None:
        """None of the ranks' code will run again, and their threads can end without their state."""
        self.swapper.clear()

    def close(self) -> None:
        while self.at_close:
            self.at_close.pop()()
        compiling.forget(self.compiled)
        mesh.forget_meshes()

    def dismantle(self) -> None:
        """Free the ranks' variables now. Left to the garbage collector, they could linger for minutes."""
        for rank in self.ranks:
            vars(rank).clear()
        vars(self).clear()
