"""Many ranks on one GPU. The first few tests need none."""

import os

import pytest
import torch
import torch.distributed as dist
from support.backends import needs_a_gpu
from torch import nn
from torch.overrides import TorchFunctionMode

import pgworld
from pgworld.isolation import cuda
from pgworld.patching import find


def on_a_gpu(test):
    return pytest.mark.gpu(needs_a_gpu(test))


def test_without_a_gpu_the_error_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pgworld.BackendUnavailableError, match="device='cuda' needs a GPU"):
        pgworld.World(2, device="cuda")
    assert pgworld.run(dist.get_rank, world_size=2, backend="fake", device="cuda") == [0, 1]


def test_gpus_that_are_not_there_fold_onto_those_that_are():
    seen = []

    class Notes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.device:
                return function(*args)
            seen.append(str(kwargs["device"] if kwargs else args[1]))

    tensor = torch.ones(1)
    with Notes(), cuda.FoldDevices(2):
        tensor.to(3), tensor.cuda(2), tensor.to("cuda:5"), tensor.to(device=torch.device("cuda", 4))
        torch.ones(1, device="cuda:3"), torch.ones(1, device="cuda"), torch.ones(1, device="cpu")
        tensor.to(torch.int8), tensor.add(7)
    assert seen == ["1", "0", "cuda:1", "cuda:0", "cuda:1", "cuda", "cpu", "torch.int8", "7"]


@pytest.mark.torch_facing
def test_torch_still_resolves_devices_where_pgworld_looks():
    assert [find(f"{module}:_get_device_index")(3) for module in cuda._RESOLVERS] == [3] * 5


@on_a_gpu
def test_each_rank_has_its_own_generator_device_and_stream():
    def look():
        first = torch.rand(2, device="cuda").tolist()
        torch.manual_seed(7)
        dist.barrier()
        seeded = torch.rand(2, device="cuda").tolist()
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        return tuple(first), seeded, torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream

    callers = torch.cuda.get_rng_state()
    firsts, seeded, devices, streams = zip(*pgworld.run(look, world_size=4, device="cuda"))
    assert len(set(firsts)) == 4 and seeded == (seeded[0],) * 4
    assert devices == tuple(rank % torch.cuda.device_count() for rank in range(4)) and len(set(streams)) == 4
    assert [each[0] for each in pgworld.run(look, world_size=4, device="cuda")] == list(firsts)
    assert torch.equal(torch.cuda.get_rng_state(), callers)


@on_a_gpu
def test_a_collective_waits_for_a_side_stream():
    def late():
        side, tensor = torch.cuda.Stream(), torch.zeros(1024, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000 * (dist.get_rank() == 0))
            work = dist.all_reduce(tensor.add_(dist.get_rank() + 1), async_op=True)
        work.wait()
        return tensor.unique().tolist()

    assert pgworld.run(late, world_size=3, device="cuda") == [[6]] * 3


@on_a_gpu
def test_a_script_written_for_a_gpu_to_each_rank():
    def script():
        local_rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(local_rank)
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).to(local_rank), device_ids=[local_rank])
        model(torch.full((1, 2), float(local_rank), device=f"cuda:{local_rank}")).sum().backward()
        torch.cuda.synchronize(local_rank)
        return model.module.weight.grad.flatten().tolist()

    size = 2 * torch.cuda.device_count() + 2
    assert pgworld.run(script, world_size=size, device="cuda") == [[pytest.approx((size - 1) / 2)] * 2] * size


@on_a_gpu
def test_fsdp2_trains_as_it_does_on_the_cpu():
    from torch.distributed.fsdp import fully_shard

    def train(device):
        torch.manual_seed(0)
        model, mesh = (
            nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))),
            dist.init_device_mesh(device, (4,)),
        )
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(4):
            losses.append(model(torch.randn(4, 8, 64)[dist.get_rank()].to(device)).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [loss.item() for loss in losses]

    on_gpu, on_cpu = (list(pgworld.run(train, each, world_size=4, device=each)) for each in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-5)
