"""`World`, `run` and `spawn` as the caller sees them."""

import gc
import os
import random
import subprocess
import sys
import threading
import time
import traceback
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pgworld


def total_of_ranks():
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    return total.item()


def test_results_come_in_rank_order():
    results = pgworld.run(lambda a, b: (dist.get_rank(), dist.get_world_size(), a + b), 1, 2, world_size=3)
    assert isinstance(results, pgworld.PerRank)
    assert results == [(0, 3, 3), (1, 3, 3), (2, 3, 3)]


def test_spawn_passes_the_rank_first():
    def main(rank, size):
        dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1", rank=rank, world_size=size)
        result = total_of_ranks(), dist.get_backend()
        dist.destroy_process_group()
        return sys.exit(0) if rank == 2 else result

    assert pgworld.spawn(main, args=(3,), nprocs=3) == [(6, "nccl"), (6, "nccl"), None]


def test_variables_last_between_runs():
    with pgworld.World(2) as world:
        world["scale"] = torch.tensor([2.0])
        world.exec("scale *= rank + 1\ndef twice(): return 2 * scale")
        assert world.exec("twice().item()") == [4, 8]
        assert [tensor.item() for tensor in world["scale"]] == [2, 4]
        world["swapped"] = pgworld.PerRank(["a", "b"])
        assert world.exec("swapped", ranks=1) == ["b"]
        del world["scale"]
        assert "scale" not in world and "twice" in world
        with pytest.raises(KeyError, match="scale"):
            world["scale"]


def test_ranks_run_in_order_around_collectives():
    events = []

    def main():
        for step in range(3):
            events.append((step, dist.get_rank()))
            dist.barrier() if step else dist.all_reduce(torch.ones(1), async_op=True).wait()

    pgworld.run(main, world_size=3)
    assert events == [(step, rank) for step in range(3) for rank in range(3)]


def test_streams_differ_by_rank_and_repeat_by_seed():
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    first = pgworld.run(draws)
    assert len({number for rank in first for number in rank}) == 12
    assert pgworld.run(draws) == first != pgworld.run(draws, seed=1)


class Custom(Exception):
    pass


def test_an_exception_arrives_as_itself_and_the_world_goes_on():
    unwound, raised = [], Custom("bad batch")

    def main():
        try:
            if dist.get_rank() == 2:
                raise raised
            time.sleep(600) if dist.get_rank() == 0 else dist.barrier()
        finally:
            unwound.append(dist.get_rank())

    with pgworld.World(4) as world:
        with pytest.raises(Custom) as caught:
            world.run(main)
        assert caught.value.__notes__ == ["raised on rank 2"]
        assert caught.value.args == ("bad batch",)
        assert traceback.extract_tb(caught.value.__traceback__)[-1].line == "raise raised"
        assert sorted(unwound) == [0, 1, 2, 3] and list(world.failures) == [2]
        assert world.run(total_of_ranks) == [10] * 4


def test_every_ranks_own_failure_is_kept():
    with pgworld.World(4) as world, pytest.raises(ZeroDivisionError) as caught:
        world.exec("dist.barrier(); {}['key'] if rank == 3 else 1 / 0")
    assert caught.value.__notes__ == [
        "raised on rank 0",
        "ranks 1-2 raised the same",
        "rank 3 raised KeyError: 'key'",
    ]


def process_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        repr(np.random.get_state()),
        dict(os.environ),
        subprocess.check_output("echo $RANK$JOB", shell=True, text=True),
        (os.getcwd(), os.sched_getaffinity(0), list(sys.path), list(warnings.filters), threading.enumerate()),
        (sys.excepthook, sys.stdout, time.sleep, threading.Thread.start, dist.ProcessGroup.shutdown.__doc__),
        (
            torch.get_num_threads(),
            torch.get_default_dtype(),
            dist.is_initialized(),
            type(dist.distributed_c10d._world),
        ),
        dict(torch.nn.modules.module._global_forward_hooks),
        torch._C._dispatch_dump("c10d::allreduce_"),
    )


@pytest.mark.torch_facing
def test_closing_leaves_the_process_as_it_was(tmp_path):
    def meddle():
        dist.init_process_group("gloo")
        torch.rand(1), random.gauss(0, 1), np.random.randn()
        os.environ["JOB"] = "mine"
        os.chdir(tmp_path)
        sys.path.append("elsewhere")
        warnings.simplefilter("ignore")
        torch.set_default_dtype(torch.float64)
        torch.nn.modules.module.register_module_forward_hook(print)
        threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
        dist.all_reduce(torch.ones(1 << 20))
        raise Custom

    before = process_state()
    with pytest.raises(Custom):
        pgworld.run(meddle)
    assert process_state() == before


@pytest.mark.torch_facing
def test_a_real_process_group_lives_beside_a_world(monkeypatch):
    from torch.distributed import _functional_collectives as functional

    def use_real_group():
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        return (
            dist.get_world_size(),
            dist.get_backend(),
            functional.all_reduce(tensor, "sum", dist.group.WORLD).item(),
        )

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        with pgworld.World(3) as world:
            assert world.run(use_real_group) == [(3, "memory", 9)] * 3
            world.run(dist.destroy_process_group)
            assert use_real_group() == (1, "gloo", 1)
        assert use_real_group() == (1, "gloo", 1)
    finally:
        dist.destroy_process_group()


def test_the_world_behind_the_singleton_can_be_replaced():
    class Counting(pgworld.RankWorld):
        def __setattr__(self, name, value):
            if name == "group_count":
                counts.append((self.rank, value))
            super().__setattr__(name, value)

    counts = []
    pgworld.run(dist.new_group, world_size=2, rank_world=Counting)
    assert {(0, 2), (1, 2)} <= set(counts)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        *((size, {}, "from 1 to 4,096") for size in (0, -1, 2.0, "4", True, None, 4097)),
        (2, {"backend": "mpi"}, "the backends are fake, gloo, memory"),
        (2, {"host": "cloud"}, "threads, processes"),
        (2, {"device": "tpu"}, "cpu, cuda"),
        (2, {"sed": 1}, "Did you mean 'seed'"),
        (2, {"timeout": -1}, "positive number"),
        (2, {"schedule": "random"}, "integer"),
        (2, {"ranks": [0]}, "fake"),
        (2, {"private_modules": ["torch"]}, "cannot be imported once"),
        (2, {"faults": [pgworld.Fail(2)]}, "no rank 2"),
    ],
)
def test_bad_options_are_refused_and_leave_no_thread(size, options, message):
    threads = threading.enumerate()
    with pytest.raises(pgworld.UsageError, match=message):
        pgworld.World(size, **options)
    assert threading.enumerate() == threads


def test_names_may_be_in_any_case():
    assert pgworld.run(dist.get_backend, world_size=2, backend=" Memory", host="THREADS") == ["memory"] * 2


def test_misuse_is_named():
    with pgworld.World(2) as world:
        with pytest.raises(pgworld.UsageError, match="start a world from inside a rank"):
            world.run(lambda: pgworld.World(2))
        with pytest.raises(pgworld.UsageError, match="use a world from inside a rank"):
            world.run(lambda: world.exec("1"))
        with pytest.raises(pgworld.UsageError, match="takes a function"):
            world.run("x = 1")
        with pytest.raises(SyntaxError):
            world.exec("x =")
    with pytest.raises(pgworld.UsageError, match="closed"):
        world.run(print)
    world.close()


def test_closing_frees_the_ranks_variables_at_once():
    gc.disable()
    try:
        with pgworld.World(2) as world:
            world.exec("x = torch.ones(2); dist.all_reduce(x)")
            references = [weakref.ref(tensor) for tensor in world["x"]]
        assert [reference() for reference in references] == [None, None] and len(world.trace) == 2
    finally:
        gc.enable()
