"""Exceptions and interrupts at random points never hang, crash, or spoil the world or its models."""

import _thread
import random
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.models import WIDTH, Block, network, split_matrices
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import pgworld
from pgworld.isolation.world_state import Isolation

pytestmark = pytest.mark.filterwarnings("ignore", "error:pgworld could not reset")
KINDS = ["ddp", "ddp with unused parameters", "fsdp1", "fsdp2", "fsdp2 with tensor parallelism"]
MODEL = None


class Planted(Exception):
    pass


def build(kind):
    global MODEL
    model = network()
    if kind.startswith("ddp"):
        model = DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters="unused" in kind)
    elif kind == "fsdp1":
        model = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block])
        )
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = (
            split_matrices(model, mesh["tp"])
            if "tensor" in kind
            else torch.nn.Sequential(*map(checkpoint_wrapper, model))
        )
        for module in (*model, model):
            fully_shard(module, mesh=mesh["dp"])
    MODEL = model


def gradients():
    MODEL.zero_grad()
    MODEL(torch.full((2, WIDTH), dist.get_rank() // 2 + 1.0).cumsum(1)).square().sum().backward()
    local = (getattr(p.grad, "_local_tensor", p.grad) for p in MODEL.parameters() if p.grad is not None)
    return torch.cat([gradient.flatten() for gradient in local]).tolist()


def fail_at_operator(rank, count):
    class Saboteur(TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.seen += 1
            if self.seen == count and dist.get_rank() == rank:
                raise Planted
            return (
                NotImplemented
                if any(t.__name__ == "DTensor" for t in types)
                else operator(*args, **kwargs or {})
            )

    with Saboteur():
        while True:
            gradients()


@pytest.mark.torch_facing
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_trains_on_after_an_exception_anywhere_in_a_step(kind, scale):
    chance = random.Random(kind)
    with pgworld.World(4, timeout=120) as world:
        world.run(build, kind)
        expected = world.run(gradients)
        for _ in range(scale(12, 100)):
            with pytest.raises(Exception) as caught:
                world.run(fail_at_operator, chance.randrange(4), chance.randrange(1, 400))
            assert not isinstance(caught.value, pgworld.Error)
            assert world.run(gradients) == expected


def busy(kind, folder, started):
    started.set()
    while True:
        gradients()
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(id).wait()
        if kind == "fsdp2":
            dcp.save(MODEL.state_dict(), checkpoint_id=folder)


@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_trains_on_after_an_interrupt_at_any_moment(kind, scale, tmp_path):
    chance, threads = random.Random(kind), threading.active_count()

    def interrupt(started, delay):
        started.wait()
        threading.Event().wait(delay)
        _thread.interrupt_main()

    with pgworld.World(4, timeout=120) as world:
        world.run(build, kind)
        expected = world.run(gradients)
        for _ in range(scale(8, 100)):
            interrupter = threading.Thread(
                target=interrupt, args=(started := threading.Event(), chance.uniform(0, 0.04))
            )
            interrupter.start()
            with pytest.raises(KeyboardInterrupt):
                world.run(busy, kind, tmp_path, started)
            interrupter.join()
            assert world.run(gradients) == expected
    assert threading.active_count() == threads


@pytest.mark.torch_facing
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [3, 60, 130])
def test_a_model_trains_on_after_an_exception_in_its_first_steps(kind, count):
    with pgworld.World(4, timeout=120) as world:
        world.run(build, kind)
        expected = world.run(gradients)
        world.run(build, kind)
        with pytest.raises(Exception) as caught:
            world.run(fail_at_operator, 1, count)
        assert not isinstance(caught.value, pgworld.Error)
        assert world.run(gradients) == world.run(gradients) == expected


@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)
@pytest.mark.parametrize("moment", ["before_run", "after_run"])
def test_an_interrupt_between_the_parts_of_a_run(moment, monkeypatch):
    original = getattr(Isolation, moment)
    with pgworld.World(3) as world:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Isolation, moment, lambda self: (_thread.interrupt_main(), original(self)))
            world.exec("import time; time.sleep(600)" if moment == "before_run" else "dist.barrier()")
        assert world.exec("x = torch.ones(1); dist.all_reduce(x); x.item()") == [3] * 3
