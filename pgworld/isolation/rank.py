"""A rank, as far as what it owns."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch

from pgworld.isolation import native, torch_world
from pgworld.isolation.swapping import Values
from pgworld.scheduler import Owner
from pgworld.scheduler.strand import local

if TYPE_CHECKING:
    from pgworld.isolation.world_state import Isolation

_tokens = itertools.count(1)


class RankState(Owner):
    def __init__(self, isolation: "Isolation", rank: int, world: torch_world.RankWorld) -> None:
        super().__init__(rank)
        self.isolation = isolation
        self.torch_world = world
        self.token = next(_tokens)
        """Tells this rank from those of other worlds, in caches that outlive a world."""
        self.values = Values()
        self.endpoint: Any = None
        """How the rank communicates. Its host sets this."""
        self.intra_op_threads = 1
        self.signal_handlers: dict[int, Any] = {}
        self.exit_functions: list[Callable[[], object]] = []
        self.repairs_due: set[str] | None = None
        """After a failed run: the groups whose DDP reducers are to be replaced before the next job."""
        self.compile_settings: dict[int, Any] = {}

    def enter_thread(self) -> None:
        torch_world.local.world = self.torch_world
        torch_world.fill_registry()
        # Otherwise backward on CUDA would move to torch's own threads, which belong to no rank.
        torch.autograd.set_multithreading_enabled(False)
        self.apply_intra_op_threads()
        if self.isolation.gpus:
            self.isolation.gpus.enter_thread(self.rank)

    def leave_thread(self) -> None:
        if self.isolation.gpus:
            self.isolation.gpus.leave_thread()
        if local.strand is not None:
            torch_world.clear_registry()
        del torch_world.local.world

    def apply_intra_op_threads(self) -> None:
        if local.strand is not None:
            local.strand.scheduler.cores.release(local.strand)  # The team would inherit a pin.
            local.strand.after_long_turn = native.dismiss_team if self.intra_op_threads > 1 else None
        torch.get_num_threads()  # A thread's first use would overwrite the count with the last one set.
        torch.set_num_threads(self.intra_op_threads)


def current_state() -> RankState | None:
    strand = local.strand
    return cast(RankState, strand.owner) if strand else None
