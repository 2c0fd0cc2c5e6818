"""torch's own tools, used on every rank at once."""

import json
import os
import random
import tempfile

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.models import WIDTH, common_folder, fit, network, split_matrices
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class _Noisy(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([index, int(os.environ["RANK"]), torch.randint(99, ()), random.randrange(99)])


def _fsdp(shape=(4,), **options):
    model, mesh = network(**options), init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def random_generators():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(dist.get_rank())
    draws = []
    for _ in range(3):  # Normals come in pairs, and each library keeps the spare one somewhere else.
        draws += [
            torch.randn(()).item(),
            torch.randn((), dtype=torch.float64).item(),
            random.gauss(0, 1),
            np.random.randn(),
        ]
        dist.barrier()
    return draws


def data_loader_with_workers():
    torch.manual_seed(dist.get_rank())
    loader = DataLoader(
        _Noisy(), 2, sampler=DistributedSampler(_Noisy()), num_workers=2, multiprocessing_context="fork"
    )
    batches = []
    for batch in loader:
        batches.append(batch.tolist())
        dist.all_reduce(batch)
    return batches


def checkpoint_saved_while_training():
    model, folder = _fsdp(), common_folder()
    fit(model, 1)
    saving = dcp.async_save(get_model_state_dict(model), checkpoint_id=folder, process_group=dist.new_group())
    losses = fit(model)
    saving.result()
    dist.barrier()
    resumed = _fsdp((2, 2), seed=5)
    state = get_model_state_dict(resumed)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    return losses, fit(resumed)


def pickled_dtensors():
    mesh = init_device_mesh("cpu", (4,))
    tensor = DTensor.from_local(torch.ones(2) * dist.get_rank(), mesh, [Shard(0)])
    everyone = [None] * 4
    dist.all_gather_object(everyone, tensor)
    return (everyone[3 - dist.get_rank()] + tensor).to_local().tolist()


def _depends_on_the_rank(x, mesh):
    y = x * dist.get_rank() + dist.get_global_rank(dist.group.WORLD, 1)
    dist.all_reduce(y)
    return DTensor.from_local(y + x.cumsum(0), mesh, [Replicate()]).redistribute(mesh, [Shard(0)]).to_local()


def compiled_functions():
    mesh, results = init_device_mesh("cpu", (4,)), []
    for backend in ("eager", "aot_eager"):
        compiled = torch.compile(_depends_on_the_rank, backend=backend, fullgraph=True, dynamic=False)
        results += [compiled(torch.ones(size), mesh).tolist() for size in (4, 8)]
    return results


def compiled_models():
    tensor_parallel = split_matrices(network(1), init_device_mesh("cpu", (4,)))
    compile = torch.compile(backend="aot_eager")
    return fit(compile(tensor_parallel), 2, stream=0), fit(compile(DDP(network(1, 0.2))), 2)


def compile_settings_and_lock():
    graphs = []

    def backend(graph, inputs):
        with torch.utils._python_dispatch._disable_current_modes():
            dist.barrier(group)
        graphs.append(graph)
        return graph

    group = dist.new_group([0, 1, 2])
    torch._dynamo.config.recompile_limit = 5 + dist.get_rank()
    with torch.compiler.set_stance("force_eager" if dist.get_rank() == 3 else "default"):
        dist.barrier()
        value = torch.compile(lambda x: x + dist.get_rank(), backend=backend)(torch.ones(())).item()
    dist.barrier()
    return value, len(graphs), torch._dynamo.config.recompile_limit, torch.compiler.is_compiling()


def dispatch_modes():
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.utils._debug_mode import DebugMode
    from torch.utils.flop_counter import FlopCounterMode

    sharded, split = _fsdp(), split_matrices(network(), init_device_mesh("cpu", (4,)))
    fit(split, 1, stream=0)
    with CommDebugMode() as communication:
        fit(sharded, 1)
    with FlopCounterMode(display=False) as flops:
        fit(DDP(network()), 1)
    with DebugMode() as debug:
        split(torch.ones(WIDTH)).sum()
    counts = {str(op): count for op, count in communication.get_comm_counts().items()}
    return counts, flops.get_total_flops(), debug.debug_string().count("\n")


def fake_tensors():
    import torch.distributed._tools.fake_collectives
    from torch._subclasses.fake_tensor import FakeTensorMode

    model, mesh = None, init_device_mesh("cpu", (4,))
    with FakeTensorMode():
        model = fully_shard(network(), mesh=mesh)
        model(torch.ones(WIDTH)).sum().backward()
    return [list(parameter.grad.to_local().shape) for parameter in model.parameters()]


def memory_trackers():
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed._tools.mem_tracker import MemTracker

    replicated, sharded, cpu = DDP(network()), _fsdp(), torch.device("cpu")
    optimizer, tracker = torch.optim.Adam(replicated.parameters()), MemTracker()
    tracker.track_external(replicated, optimizer)
    with tracker:
        fit(replicated, 1, optimizer=optimizer)
    optimizer = torch.optim.Adam(sharded.parameters())
    with FSDPMemTracker(sharded, optimizer) as fsdp_tracker:
        fit(sharded, 1, optimizer=optimizer)
    lasting = {
        str(kind): size
        for kind, size in fsdp_tracker.get_tracker_snapshot()[cpu].items()
        if "SHARDED" in str(kind) or "OPT" in str(kind)
    }
    return tracker.get_tracker_snapshot("peak")[cpu]["Total"], lasting


def profiler():
    model, counts = DDP(network()), []

    def on_trace(profile):
        counts.append(sum(event.count for event in profile.key_averages() if event.key == "aten::addmm"))
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            profile.export_chrome_trace(file.name)
            with open(file.name) as saved:
                counts.append("aten::addmm" in json.dumps(json.load(saved)))

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=2)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=on_trace, record_shapes=True) as profile:
        for _ in range(6):
            fit(model, 1)
            profile.step()
    return counts


def forward_mode_and_parametrizations():
    from torch.autograd import forward_ad
    from torch.nn.utils import parametrizations, parametrize

    layer = parametrizations.weight_norm(torch.nn.Linear(2, 2))
    with forward_ad.dual_level(), parametrize.cached():
        dual = forward_ad.make_dual(torch.ones(1) * dist.get_rank(), torch.ones(1))
        first = layer.weight
        dist.barrier()
        inside = [forward_ad.unpack_dual(dual * dual).tangent.item(), layer.weight is first]
    dist.barrier()
    return inside, layer.weight is layer.weight


def checkpoints_with_cached_plans():
    model, folder = _fsdp(), common_folder()
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in range(2):
        fit(model, 1)
        dcp.save(model.state_dict(), checkpoint_id=f"{folder}/{step}", planner=planner)
    state = network(seed=5).state_dict()
    dcp.load(state, checkpoint_id=f"{folder}/1")
    return [tensor.sum().item() for tensor in state.values()]


def sharded_tensors():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    tensor = sharded_tensor.ones(
        sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(4)]), 8
    )
    tensor.local_tensor().mul_(dist.get_rank())
    tensor.gather(0, whole := None if dist.get_rank() else torch.zeros(8))
    return dist.get_rank() or whole.tolist()


def symbolic_tracing_on_some_ranks():
    class Waits(torch.nn.Sequential):
        def forward(self, x):
            dist.barrier()
            return super().forward(x)

    model = Waits(torch.nn.ReLU())
    made = torch.fx.symbolic_trace(model) if dist.get_rank() % 2 else model(torch.ones(1))
    return isinstance(made, torch.Tensor), torch.nn.ReLU()(torch.ones(1)).item()


def compiled_autograd_on_some_ranks():
    import contextlib

    from torch._dynamo import compiled_autograd, utils

    model, compiler = network(), torch.compile(backend="eager")
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    with compiled_autograd._enable(compiler) if dist.get_rank() % 2 else contextlib.nullcontext():
        dist.barrier()
        model(torch.ones(WIDTH)).sum().backward()
        dist.barrier()
    return utils.counters["stats"]["unique_graphs"], [
        parameter.grad.sum().item() for parameter in model.parameters()
    ]
