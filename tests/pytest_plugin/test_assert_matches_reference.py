import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import pgworld
from pgworld.testing import assert_collectives, assert_matches_reference

pytestmark = pytest.mark.world(4)
PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


@pytest.fixture
def reference():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Softmax(-1))


@pytest.fixture
def model(reference):
    return copy.deepcopy(reference)


def batch(seed):
    return torch.randn(3, 8, generator=torch.Generator().manual_seed(seed), requires_grad=True)


def test_ddp(model, reference, rank):
    assert_matches_reference(DistributedDataParallel(model), reference, batch(rank))
    assert all(parameter.grad is None for parameter in [*model.parameters(), *reference.parameters()])


def test_fsdp_with_a_loss(model, reference, rank):
    fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    for _ in range(2):
        assert_matches_reference(model, reference, batch(rank), loss=lambda output: output.square().mean())


def test_tensor_parallel(model, reference):
    parallelize_module(model, init_device_mesh("cpu", (4,)), PLAN)
    assert_matches_reference(model, reference, batch(0))
    with assert_collectives("all_reduce"):
        model(batch(0)).sum().item()


def test_two_dimensions(model, reference):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    fully_shard(parallelize_module(model, mesh["tensor"], PLAN), mesh=mesh["data"])
    assert_matches_reference(model, reference, batch(mesh["data"].get_local_rank()))


def test_a_layer_sharded_by_hand(reference, rank):
    whole, part = reference[0], nn.Linear(8, 4)
    part.load_state_dict({name: value.chunk(4)[rank] for name, value in whole.state_dict().items()})
    assert_matches_reference(part, whole, batch(0).detach())
    # The input's gradient is partial until it is summed over the ranks.
    with pytest.raises(AssertionError, match=r"^the gradient of input\[0\] does not match"):
        assert_matches_reference(part, whole, batch(0))


def test_gradients_that_were_not_averaged(model, reference, rank):
    assert_matches_reference(model, reference, batch(rank), gradients=False)
    with pytest.raises(AssertionError, match=rf"(?s)^the gradient of 0.weight .* rank {rank}.*Also.*2.bias"):
        assert_matches_reference(model, reference, batch(rank))


def test_a_wrong_output_on_one_rank_leaves_no_other_waiting(model, reference, rank):
    model.register_forward_hook(lambda module, args, output: output + (rank == 2))
    if rank == 2:
        with pytest.raises(AssertionError, match=r"^output does not match the reference on rank 2"):
            assert_matches_reference(model, reference, batch(0))
    else:
        assert_matches_reference(model, reference, batch(0))


def test_dropout_keywords_and_nested_outputs(rank):
    class Model(nn.Linear):
        def forward(self, x, *, scale):
            return {"y": [nn.functional.dropout(super().forward(x)) * scale], "label": "text"}

    torch.manual_seed(0)
    reference = Model(8, 8)
    parallel = DistributedDataParallel(copy.deepcopy(reference))
    assert_matches_reference(parallel, reference, batch(rank), kwargs={"scale": 2})


def test_bad_input(model, reference):
    with pytest.raises(pgworld.UsageError, match="deepcopy"):
        assert_matches_reference(DistributedDataParallel(reference), reference, batch(0))
    with pytest.raises(pgworld.UsageError, match="takes the parallel module"):
        assert_matches_reference(model, batch(0))
    with pytest.raises(pgworld.DivergenceError, match=r"reference\.weight differs"):
        assert_matches_reference(model, nn.Linear(8, 8), batch(0))
    with pytest.raises(AssertionError, match=r"only the reference has .*0\.bias"):
        assert_matches_reference(nn.Sequential(model), reference, batch(0))
    assert dist.get_world_size() == 4
