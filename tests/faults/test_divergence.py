"""`assert_replicated`, and the checks of `strict=True`."""

import pytest
import torch
import torch.distributed as dist
from support.faults import fault_of
from support.models import WIDTH, Block, network, split_matrices
from support.programs import training
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard

import pgworld
from pgworld import DivergenceError, PortabilityError


def test_a_parameter_that_has_drifted():
    def main():
        model = network()
        pgworld.assert_replicated(model)
        model[1].up.bias.data[3] += 0.25 * (dist.get_rank() == 2)
        pgworld.assert_replicated(model, atol=0.3)
        pgworld.assert_replicated(model)  # here

    error = fault_of(main, DivergenceError, 4)
    assert (error.name, error.max_difference) == ("1.up.bias", pytest.approx(0.25))
    assert [call.ranks for call in error.calls] == [(0, 1, 3), (2,)]
    assert "1.up.bias differs between rank 0 and rank 2, by up to 0.25" in str(error)


@pytest.mark.world(4)
def test_what_counts_as_replicated(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    by_column = torch.full((2,), float(rank % 2))
    pgworld.assert_replicated(DTensor.from_local(by_column, mesh, [Replicate(), Shard(0)]))
    pgworld.assert_replicated(by_column, mesh.get_group(0))
    pgworld.assert_replicated({"nan": torch.tensor(float("nan")), "empty": [torch.ones(0)], "step": 3})
    for different in (
        DTensor.from_local(by_column, mesh, [Shard(0), Replicate()]),
        torch.ones(rank),
        torch.tensor(2**60 + rank),
    ):
        with pytest.raises(DivergenceError):
            pgworld.assert_replicated(different)


def own_batch_for_tensor_parallelism():
    model = split_matrices(torch.nn.Sequential(Block()), init_device_mesh("cpu", (2,)))
    DTensor.from_local(torch.randn(WIDTH), model[0].up.weight.device_mesh, [Replicate()])  # here


def other_fsdp2_modules():
    model, mesh = network(), init_device_mesh("cpu", (2,))
    model.forward = lambda x: model[dist.get_rank()](x)  # here
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model(torch.ones(WIDTH))


def other_fsdp1_modules():
    model = network()
    model.forward = lambda x: model[dist.get_rank()](x)  # here
    FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block])
    )(torch.ones(WIDTH))


def reliance_on_tags():
    if dist.get_rank():
        works = [dist.irecv(torch.ones(1), 0, tag=tag) for tag in (2, 1)]  # here
    else:
        works = [dist.isend(torch.ones(1), 1, tag=tag) for tag in (1, 2)]  # here
    return [work.wait() for work in works]


def any_source():
    dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.ones(1))  # here


def other_order_of_groups():
    groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * dist.get_rank()]
    works = [dist.barrier(group, async_op=True) for group in groups]  # here
    return [work.wait() for work in works]


@pytest.mark.torch_facing
@pytest.mark.parametrize(
    ("program", "kind"),
    [
        *(
            (program, DivergenceError)
            for program in (own_batch_for_tensor_parallelism, other_fsdp2_modules, other_fsdp1_modules)
        ),
        *((program, PortabilityError) for program in (reliance_on_tags, any_source, other_order_of_groups)),
    ],
)
def test_only_strict_refuses(program, kind):
    assert len(pgworld.run(program, world_size=2)) == 2
    fault_of(program, kind, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "program",
    [
        training.tensor_parallel_under_fsdp2,
        training.hybrid_sharding,
        training.fsdp1,
        training.pipeline_schedules,
        training.sequence_parallel,
    ],
)
def test_strict_accepts_portable_training(program):
    assert pgworld.run(program, strict=True) == pgworld.run(program)
