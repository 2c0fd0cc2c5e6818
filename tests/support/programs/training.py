"""Each way of training in parallel."""

import functools

import torch
import torch.distributed as dist
from support.models import WIDTH, Block, fit, network, split_matrices
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel as DDP


def _sharded(model, **options):
    for module in (*model, model):
        fully_shard(module, **options)
    return model


def ddp_with_dropout_and_buckets():
    model = nn.Sequential(network(3, 0.3, seed=dist.get_rank()), nn.BatchNorm1d(4))
    return fit(DDP(model, bucket_cap_mb=1e-4))


def ddp_with_unused_parameters():
    model = network(2)
    model.forward = lambda x: model[dist.get_rank() % 2](x)
    return fit(DDP(model, find_unused_parameters=True, bucket_cap_mb=1e-4))


def ddp_with_a_hook_that_communicates():
    model = DDP(network())
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return fit(model, 4)


def ddp_with_a_static_graph_and_a_builtin_hook():
    model = DDP(network(), static_graph=True, gradient_as_bucket_view=True)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return [round(loss, 2) for loss in fit(model)]


def ddp_with_sparse_gradients():
    torch.manual_seed(0)
    model = DDP(nn.Embedding(6, 2, sparse=True))
    model(torch.tensor([0, dist.get_rank()])).square().sum().backward()
    return model.module.weight.grad.to_dense().tolist()


def zero_with_uneven_inputs():
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    with Join([model, optimizer]):
        losses = fit(model, 4 - dist.get_rank() % 3, optimizer=optimizer)
    optimizer.consolidate_state_dict(1)
    return losses, model.module[0].up.weight.sum().item()


def fsdp1():
    policy = ModuleWrapPolicy([Block])
    model = FullyShardedDataParallel(
        network(dropout=0.2), device_id=torch.device("cpu"), auto_wrap_policy=policy
    )
    optimizer = torch.optim.Adam(model.parameters())
    losses, norm = fit(model, optimizer=optimizer), model.clip_grad_norm_(1.0).item()
    return losses, norm, len(FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"])


def fsdp2_with_checkpointing():
    model = nn.Sequential(*map(checkpoint_wrapper, network(dropout=0.3)))
    return fit(_sharded(model, mesh=init_device_mesh("cpu", (4,))))


def hybrid_sharding():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return fit(_sharded(network(), mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64)))


def tensor_parallel_under_fsdp2():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = _sharded(split_matrices(network(dropout=0.2), mesh["tp"]), mesh=mesh["dp"])
    return fit(model, stream=mesh["dp"].get_local_rank())


def sequence_parallel():
    mesh, model = init_device_mesh("cpu", (4,)), network()
    for block in model:
        up, down = (
            parallel.ColwiseParallel(input_layouts=Shard(1)),
            parallel.RowwiseParallel(output_layouts=Shard(1)),
        )
        parallel.parallelize_module(
            block, mesh, {"norm": parallel.SequenceParallel(), "up": up, "down": down}
        )
    return fit(model)


def loss_parallel():
    torch.manual_seed(0)
    plan = parallel.ColwiseParallel(use_local_output=False)
    head = parallel.parallelize_module(nn.Linear(WIDTH, 12), init_device_mesh("cpu", (4,)), plan)
    losses = []
    for _ in range(2):
        with parallel.loss_parallel():
            loss = nn.functional.cross_entropy(head(torch.randn(5, WIDTH)), torch.randint(12, (5,)))
            loss.backward()
        losses.append(loss.full_tensor().item())
    return losses, head.weight.grad.to_local().sum(1).tolist()


def context_parallel():
    """Its attention kernels need a GPU. Sharding the buffers and patching torch for the block do not."""
    from torch.distributed.tensor import experimental
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    mesh, tokens = init_device_mesh("cpu", (4,)), torch.arange(16.0).view(1, 16)
    plain, handlers = (
        nn.functional.scaled_dot_product_attention,
        len(DTensor._op_dispatcher._custom_op_handlers),
    )
    with experimental.context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[1]):
        (whole,) = context_parallel_unshard(mesh, [tokens], [1])
        inside = [tokens.tolist(), whole.tolist(), nn.functional.scaled_dot_product_attention is plain]
        inside.append(len(DTensor._op_dispatcher._custom_op_handlers) - handlers)
    dist.barrier()
    return inside, nn.functional.scaled_dot_product_attention is plain


def uneven_dtensors():
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    tensor = distribute_tensor(torch.randn(7, 3), mesh, [Shard(0), Shard(1)])
    layouts = ([Shard(1), Shard(0)], [Replicate(), Shard(0)], [Shard(0), Shard(0)])
    moved = [(tensor * 2).redistribute(mesh, layout).to_local().tolist() for layout in layouts]
    summed = DTensor.from_local(torch.ones(2) * dist.get_rank(), mesh, [Partial("max"), Partial("max")])
    return moved, (tensor.T @ tensor).full_tensor().tolist(), summed.full_tensor().tolist()


def _pipeline(schedule, places):
    rank = dist.get_rank()
    count = 4 * len(places(0))
    stages = [
        pipelining.PipelineStage(network(1, seed=i), i, count, torch.device("cpu")) for i in places(rank)
    ]
    pipeline = schedule(stages if len(stages) > 1 else stages[0], 8, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD([p for stage in stages for p in stage.submod.parameters()], lr=0.05)
    torch.manual_seed(9)
    seen = []
    for _ in range(2):
        x, y, losses = torch.randn(8, WIDTH), torch.randn(8, WIDTH), []
        last = {"target": y, "losses": losses} if count - 1 in places(rank) else {}
        optimizer.zero_grad()
        pipeline.step(*[x] * (rank == 0), **last)
        optimizer.step()
        seen += [loss.item() for loss in losses]
    return seen, stages[0].submod[0].up.weight.sum().item()


def pipeline_schedules():
    run = functools.partial(_pipeline, places=lambda rank: [rank])
    looped = functools.partial(_pipeline, places=lambda rank: [rank, rank + 4])
    results = [
        run(pipelining.ScheduleGPipe),
        run(pipelining.Schedule1F1B),
        looped(pipelining.ScheduleInterleaved1F1B),
        looped(pipelining.ScheduleLoopedBFS),
        looped(pipelining.ScheduleInterleavedZeroBubble),
    ]
    if torch.__version__ >= "2.13":  # Earlier, this fails to infer its shapes on real processes too.
        results.append(_pipeline(pipelining.ScheduleZBVZeroBubble, lambda rank: [rank, 7 - rank]))
    return results
