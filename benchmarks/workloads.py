"""What is timed. Each function runs inside a rank, sets up, and returns the step to repeat."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[], object]
COLLECTIVES = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"),
    *("gather", "scatter", "all_to_all", "send and recv"),
)


def collective(name: str, size: int) -> Step:
    """`size` is the bytes of the whole message: for all_gather, of its output."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    piece = torch.zeros(max(size // 4 // ranks, 1))
    joined = torch.zeros(len(piece) * ranks)
    whole = torch.zeros(size // 4)
    pieces = list(joined.chunk(ranks)) if rank == 0 else None
    return {
        "all_reduce": partial(dist.all_reduce, whole),
        "broadcast": partial(dist.broadcast, whole, 0),
        "reduce": partial(dist.reduce, whole, 0),
        "all_gather": partial(getattr(dist, "all_gather_single", dist.all_gather_into_tensor), joined, piece),
        "reduce_scatter": partial(
            getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor), piece, joined
        ),
        "gather": partial(dist.gather, piece, pieces, 0),
        "scatter": partial(dist.scatter, piece, pieces, 0),
        "all_to_all": partial(dist.all_to_all_single, torch.zeros_like(joined), joined),
        "send and recv": partial(dist.recv, whole, rank - 1)
        if rank % 2
        else partial(dist.send, whole, rank + 1),
        "barrier": dist.barrier,
    }[name]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(torch.relu(self.up(x)))


def training(technique: str, width: int = 64, blocks: int = 4, batch: int = 16) -> Step:
    """One step of SGD on a stack of residual MLP blocks. The defaults are the small model."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    model = nn.Sequential(
        *(Block(width) for _ in range(blocks // ranks if technique == "pipeline" else blocks))
    )
    data = torch.ones(batch, width)
    if technique == "DDP":
        model = DistributedDataParallel(model)
        if dist.get_backend() == "fake":  # The floor: torch's fake group gives DDP no result.
            model.register_comm_hook(None, noop_hook)
    elif technique == "FSDP1":
        model = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block])
        )
    elif technique == "FSDP2":
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    elif technique == "tensor-parallel":
        for block in model:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def forward_and_backward() -> None:
        model(data).square().mean().backward()

    work: Step = forward_and_backward
    if technique == "pipeline":
        stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
        work = partial(schedule.step, *[data] * (rank == 0), target=data if rank == ranks - 1 else None)

    def step() -> None:
        optimizer.zero_grad()
        work()
        optimizer.step()

    return step
