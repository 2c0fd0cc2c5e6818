"""A few ranks stand for a whole world, with or without FakeTensorMode."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import pgworld
from pgworld.collectives.fsdp_chunks import Chunks
from pgworld.conformance import COLLECTIVES, check_collective

pytestmark = pytest.mark.filterwarnings("ignore")


def model():
    return nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12), nn.Linear(12, 8))


def train(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(3):
        module(torch.ones(4, 8)).sum().backward()
        optimizer.step()


def ddp():
    train(nn.parallel.DistributedDataParallel(nn.Sequential(model(), nn.BatchNorm1d(8))))


def fsdp2():
    module = model()
    fully_shard(module[0])
    train(fully_shard(module))


def tensor_parallel_under_fsdp2():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    module = parallel.parallelize_module(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), mesh["tp"], plan)
    train(fully_shard(module, mesh=mesh["dp"]))


def by_hand():
    rank, tensor = dist.get_rank(), torch.ones(8)
    dist.all_reduce(tensor, async_op=True).wait()
    dist.all_to_all_single(torch.empty(8), tensor)
    dist.all_gather([torch.empty(8) for _ in range(4)], tensor)
    functional.reduce_scatter_tensor(tensor, "avg", 0, dist.group.WORLD).sum()
    dist.all_gather_object([None] * 4, rank)
    sending = dist.isend(tensor, (rank + 1) % 4)
    dist.recv(torch.empty(8), (rank - 1) % 4)
    sending.wait()
    dist.barrier()


def calls_of(program, fake_tensors=False, **options):
    def run():
        with FakeTensorMode() if fake_tensors else contextlib.nullcontext():
            program()
        return dist.group.WORLD._get_sequence_number_for_group()

    with pgworld.World(4, **options) as world:
        numbers = world.run(run)
        fields = ("op", "sequence_number", "shape", "dtype")
        calls = {
            rank: [[getattr(call, field) for field in fields] for call in world.trace if call.rank == rank]
            for rank in (0, 3)
        }
    return numbers[0], numbers[-1], calls


@pytest.mark.torch_facing
@pytest.mark.parametrize("program", [ddp, fsdp2, tensor_parallel_under_fsdp2, by_hand])
def test_trace_and_sequence_numbers_are_those_of_a_real_world(program):
    expected = calls_of(program)
    assert len(expected[2][3]) > 5
    assert calls_of(program, backend="fake", ranks=[0, 3]) == expected
    assert calls_of(program, backend="fake", ranks=[0, 3], fake_tensors=True) == expected


@pytest.mark.parametrize("ranks", [[0], [1, 3]])
def test_no_output_is_uninitialised_whoever_is_absent(ranks):
    with pgworld.World(4, backend="fake", ranks=ranks) as world:
        assert all(check_collective(world, name) for name in COLLECTIVES if name != "recv_from_any")


def test_no_data_moves_and_results_say_so():
    def exchange():
        summed, told = torch.tensor([dist.get_rank() + 1]), torch.tensor([dist.get_rank() + 5])
        dist.all_reduce(summed)
        dist.broadcast(told, 0)
        return summed.item(), told.item()

    results = pgworld.run(exchange, world_size=2, backend="fake")
    assert results == [(1, 5), (2, 0)] and not results.real and "not real" in repr(results)


def test_a_receive_from_any_absent_rank():
    def receive():
        tensor = torch.full((2,), torch.nan)
        return dist.recv(tensor), tensor.tolist()

    assert pgworld.run(receive, world_size=8, backend="fake", ranks=[0]) == [(1, [0, 0])]


def test_objects_pass_between_the_ranks_that_run():
    def exchange():
        rank, gathered, present, absent, dealt = dist.get_rank(), [None] * 3, [None], [1, 2], [None]
        dist.all_gather_object(gathered, "x" * (rank + 1))
        present[0] = {"from": "y" * 50 * rank}
        dist.broadcast_object_list(present, 0)
        dist.broadcast_object_list(absent, 1)
        dist.scatter_object_list(dealt, ["a", "b", "ccc"], 0)
        return gathered, present, absent, dealt

    assert pgworld.run(exchange, world_size=3, backend="fake", ranks=[0, 2]) == [
        (["x", "x", "xxx"], [{"from": ""}], [None, None], ["a"]),
        (["x", "xxx", "xxx"], [{"from": ""}], [None, None], ["ccc"]),
    ]


def test_ddp_leaves_a_replicas_parameters_alone():
    def wrap():
        module = nn.Linear(3, 3)
        before = module.weight.clone()
        return torch.equal(nn.parallel.DistributedDataParallel(module).module.weight, before)

    assert pgworld.run(wrap, world_size=4096, backend="fake", ranks=[0, 4095]) == [True, True]


@pytest.mark.torch_facing
@pytest.mark.parametrize("ranks", [[1], [0, 2, 3]])
def test_a_pipeline_stage_that_knows_its_shapes_needs_no_neighbours(ranks):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def step():
        rank, layer = dist.get_rank(), nn.Linear(4, 4)
        given, made = torch.ones(2, 4, requires_grad=rank > 0), torch.ones(2, 4, requires_grad=True)
        stage = PipelineStage(layer, rank, 4, torch.device("cpu"), input_args=given, output_args=made)
        schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(*[torch.ones(8, 4)] * (rank == 0), target=torch.ones(8, 4) if rank == 3 else None)
        return bool(layer.weight.grad.isfinite().all())

    assert pgworld.run(step, world_size=4, backend="fake", ranks=ranks) == [True] * len(ranks)


def test_mismatches_are_found_under_fake_tensors():
    def disagree():
        with FakeTensorMode():
            dist.all_reduce(torch.ones(1 + dist.get_rank()))

    with pytest.raises(pgworld.MismatchError):
        pgworld.run(disagree, world_size=64, backend="fake", ranks=[0, 63])


@pytest.mark.torch_facing
def test_tracing_a_collective_is_not_making_it():
    from torch.fx.experimental.proxy_tensor import make_fx

    def add_up(tensor):
        return functional.all_reduce(tensor, "sum", dist.group.WORLD) + 1

    def run():
        make_fx(add_up, tracing_mode="fake")(torch.ones(3))
        torch.compile(add_up, backend="aot_eager")(torch.ones(3))
        return dist.group.WORLD._get_sequence_number_for_group()

    assert pgworld.run(run, world_size=8, backend="fake", ranks=[0]) == [1]


@pytest.mark.torch_facing
def test_a_huge_world_shards_a_huge_model_without_cutting_every_chunk(monkeypatch):
    def step():
        with FakeTensorMode():
            layers = nn.Sequential(*(nn.Linear(32_768, 32_768, bias=False) for _ in range(8)))
            for module in (*layers, layers):
                fully_shard(module)
            layers(torch.ones(1, 32_768)).sum().backward()
            return tuple(layers[0].weight.grad.to_local().shape)

    monkeypatch.setattr(torch, "chunk", None)
    with pgworld.World(4096, backend="fake", ranks=[0, 4095]) as world:
        assert world.run(step) == [(8, 32_768)] * 2
        assert [call.op for call in world.trace if call.rank == 4095].count("reduce_scatter_tensor") == 8


@pytest.mark.torch_facing
@pytest.mark.parametrize("length", [0, 1, 5, 6, 7, 13])
def test_chunks_are_torchs(length):
    from torch.distributed.fsdp._fully_shard._fsdp_common import _chunk_with_empty

    tensor = torch.arange(2 * length).view(2, length)
    torch.testing.assert_close(list(Chunks(tensor, 6, 1)), _chunk_with_empty(tensor, 6, 1))
