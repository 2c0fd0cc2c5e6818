"""What a `World` does, wherever its ranks live."""

import contextlib
import os
import random
import signal
import time
import traceback

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.hosts import SIZE, torch_facing

import pgworld
from pgworld.collectives.recording import recording
from pgworld.demo.training import train

RANKS = list(range(SIZE))


def sum_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return total.item()


def assert_usable(world):
    assert world.run(sum_of_ranks) == [6] * SIZE


def test_every_rank_returns_its_result(world):
    def describe(first, *, second):
        return dist.get_rank(), dist.get_world_size(), os.environ["RANK"], first + second, sum_of_ranks()

    assert world.run(describe, 1, second=2) == [(rank, SIZE, str(rank), 3, 6) for rank in RANKS]
    some = world.run_on([1, 3], dist.get_rank)
    assert (some, some.ranks) == ([1, 3], (1, 3))


def test_ranks_are_processes_of_their_own_unless_they_are_threads(world, host):
    assert len(set(world.run(os.getpid))) == (1 if host == "threads" else SIZE)


def test_variables(world):
    world.exec("x = rank * 10")
    world["y"] = torch.zeros(1)
    world["z"] = pgworld.PerRank("abcd")
    assert world.exec("y += rank\nx + y.item(), z") == [(11 * rank, "abcd"[rank]) for rank in RANKS]
    assert world["x"] == [0, 10, 20, 30]
    assert {"x", "y", "z"} <= set(world.names())
    del world["x"]
    with pytest.raises(KeyError):
        world["x"]


def test_an_argument_is_each_ranks_own_copy(world):
    shared = torch.zeros(1)
    assert world.run(lambda tensor: tensor.add_(1).item(), shared) == [1] * SIZE
    assert shared.item() == 0


def test_a_namespace_lends_its_names_and_its_functions_see_the_ranks(host):
    notebook = {"__name__": "__main__"}
    exec("import torch\nscale = 2\nmodel = torch.nn.Linear(1, 1)\ndef scaled(): return scale * x", notebook)
    with pgworld.World(SIZE, host=host, namespace=notebook) as world:
        assert world.exec("x = rank\nmodel.bias.data.fill_(rank)\nscaled()") == [0, 2, 4, 6]
        exec("scale = 3", notebook)
        exec("parameters = list(model.parameters())", notebook)
        assert world.exec("scaled(), model.bias.item(), parameters[1] is model.bias") == [
            (3 * rank, rank, True) for rank in RANKS
        ]
        world.exec("scale = 3")
        notebook["scale"] = 5
        assert world["scale"] == [3] * SIZE
    assert "x" not in notebook


def test_a_class_of_the_callers_comes_back_as_itself(world):
    class Point:
        def __init__(self, x):
            self.x = x

    method = Point.__init__
    points = world.run(lambda: Point(dist.get_rank()))
    assert [(type(point), point.x) for point in points] == [(Point, rank) for rank in RANKS]
    assert Point.__init__ is method


@torch_facing
def test_tensors_come_back_with_their_views_and_gradients(world):
    def make():
        weight = torch.nn.Parameter(torch.ones(2))
        (weight * dist.get_rank()).sum().backward()
        base = torch.arange(4, dtype=torch.bfloat16)
        return weight, base, base[2:], torch.empty(0)

    weight, base, view, empty = world.run(make)[3]
    view.zero_()
    assert (weight.grad.tolist(), base.tolist(), empty.shape) == ([3, 3], [0, 1, 0, 0], (0,))


def test_dtensor_shards_come_back(world):
    def shard():
        from torch.distributed.tensor import Shard, distribute_tensor

        return distribute_tensor(torch.arange(8), dist.init_device_mesh("cpu", (SIZE,)), [Shard(0)])

    shards = world.run(shard)
    assert [shard.to_local().tolist() for shard in shards] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (shards[1].shape, shards[1].device_mesh.get_coordinate()[0]) == ((8,), 1)


@torch_facing
def test_wrapped_models_come_back_with_their_parameters(world):
    world.exec("""
        from torch.distributed.fsdp import fully_shard
        replica = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        sharded = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh())
        torch.nn.init.constant_(sharded[0].weight, rank)
        fully_shard(sharded)
        for model, width in ((replica, 1), (sharded, 2)):
            model(torch.ones(1, width)).sum().backward()
    """)
    assert [model.module.weight.grad.item() for model in world["replica"]] == [1] * SIZE
    layers = [model[0] for model in world["sharded"]]
    assert [layer.weight.to_local().tolist() for layer in layers] == [[[r, r]] for r in RANKS]
    assert [layer.bias.grad.to_local().item() for layer in layers] == world.exec(
        "sharded[0].bias.grad.to_local().item()"
    )


def test_output_is_told_apart_by_rank(world, host):
    written = {}
    world.output = lambda rank, stream, text: written.update(
        {(rank, stream): written.get((rank, stream), "") + text}
    )
    world.exec("import sys\nprint('é', rank)\nprint('!', end='', file=sys.stderr)")
    seen = [int(os.environ["RANK"])] if host == "torchrun" else RANKS
    assert written == {(r, "stdout"): f"é {r}\n" for r in seen} | {(r, "stderr"): "!" for r in seen}


def test_the_same_seed_gives_the_same_streams(host):
    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    draws = pgworld.run(draw, host=host, seed=5)
    assert draws == pgworld.run(draw, seed=5)
    assert len(set(draws)) == SIZE


@torch_facing
def test_nothing_is_printed_unasked(host, capfd):
    assert pgworld.run(lambda: dist.new_group().size(), host=host) == [SIZE] * SIZE
    assert capfd.readouterr() == ("", "")


def test_the_demo_gives_the_same_losses(host):
    def losses(host):
        return pgworld.run(lambda: train(steps=3, sample_length=1).losses, host=host)

    torch.testing.assert_close(list(losses(host)), list(losses("threads")), rtol=1e-5, atol=0)


def test_the_trace_is_gathered_and_outlasts_the_world(world):
    def communicate():
        with recording() as records:
            sum_of_ranks()
        dist.barrier()
        return [record.op for record in records]

    assert world.run(communicate) == [["all_reduce"]] * SIZE
    world.close()
    calls = sorted((r.sequence_number, r.rank, r.op, r.bytes, r.file) for r in world.trace)
    assert calls == [(1, r, "all_reduce", 8, __file__) for r in RANKS] + [
        (2, r, "barrier", 0, __file__) for r in RANKS
    ]


@torch_facing
def test_a_program_may_make_and_destroy_its_own_groups(world):
    def program():
        dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1")
        pair, _ = dist.new_subgroups(2)
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total, group=pair)
        backend = dist.get_backend()
        dist.destroy_process_group()
        return backend, total.item(), dist.is_initialized()

    for _ in range(2):
        assert world.run(program) == [("nccl", total, False) for total in (1, 1, 5, 5)]
    assert_usable(world)


@torch_facing
def test_strided_views_move_the_right_elements(world):
    def exchange():
        table = torch.arange(6).reshape(2, 3) + 10 * dist.get_rank()
        dist.broadcast(table[:, 0], src=1)
        dist.all_reduce(table[:, 1], async_op=True).get_future().wait()
        if dist.get_rank() < 2:
            dist.recv(table[:, 2], 1) if dist.get_rank() == 0 else dist.send(table[:, 2], 0)
        return table.tolist()

    assert world.run(exchange)[0] == [[10, 64, 12], [13, 76, 15]]


@torch_facing
def test_legal_orders_are_not_faults(world):
    def program():
        rank, groups = dist.get_rank(), [dist.new_group(), dist.new_group()]
        tensors = [torch.ones(1), torch.ones(2)]
        order = [0, 1] if rank % 2 else [1, 0]
        for handle in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
            handle.wait()
        if rank:
            return dist.send(torch.ones(1), 0)
        time.sleep(0.5)  # The others wait for longer than it takes to call a deadlock.
        return sorted(dist.recv(torch.ones(1)) for _ in range(SIZE - 1))

    assert world.run(program)[0] == [1, 2, 3]


# Faults.


def test_pytests_own_exceptions_keep_their_type(world):
    with pytest.raises(pytest.fail.Exception, match="on purpose"):
        world.run(pytest.fail, "on purpose")


class Refused(KeyError):
    def __init__(self, who, *, why):
        super().__init__(f"{who}: {why}")
        self.who = who


def test_an_exception_keeps_its_type_attributes_cause_and_traceback(world):
    def refuse():
        if dist.get_rank() == 2:
            raise Refused(2, why="no") from OSError(2, "gone", "file.txt")
        dist.barrier()

    with pytest.raises(Refused, match="2: no") as caught:
        world.run(refuse)
    error, frame = caught.value, traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (error.who, error.__cause__.filename, error.__notes__) == (2, "file.txt", ["raised on rank 2"])
    assert (frame.name, frame.filename, frame.line[:13]) == ("refuse", __file__, "raise Refused")
    assert list(world.failures) == [2]
    assert caught.traceback[-1].frame.code.raw.co_firstlineno == refuse.__code__.co_firstlineno


@torch_facing
def test_variables_groups_and_models_survive_an_exception(world):
    world.exec("""
        pair = dist.new_group([0, 1])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    """)
    with pytest.raises(ZeroDivisionError):
        world.exec("kept = rank\nloss = model(torch.ones(1)).sum()\n1 / rank\nloss.backward()")
    assert world.exec("""
        model.zero_grad()
        model(torch.tensor([float(rank)])).sum().backward()
        total = torch.tensor(kept)
        if rank < 2:
            dist.all_reduce(total, group=pair)
        total.item(), model.module.weight.grad.item()
    """) == [(1, 1.5), (1, 1.5), (2, 1.5), (3, 1.5)]


@pytest.mark.parametrize(
    ("source", "field"),
    [
        ("dist.all_reduce(torch.ones(2 + (rank == 1)))", "element count"),
        ("dist.broadcast(torch.ones(2, dtype=torch.int32 if rank else torch.float32), 0)", "dtype"),
        ("dist.all_reduce(torch.ones(1)) if rank else dist.barrier()", "operation"),
        (
            "rank < 2 and (dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(9), 1))",
            "element count",
        ),
        ("dist.new_group([0, 1] if rank < 2 else [2, 3])", "members"),
    ],
)
def test_a_mismatch_is_reported_before_any_data_moves(world, source, field):
    with pytest.raises(pgworld.MismatchError) as caught:
        world.exec(source)
    assert caught.value.field == field
    assert {call.source for call in caught.value.calls} == {source}
    assert_usable(world)


@torch_facing
def test_a_deadlock_names_each_ranks_call_number_and_line(world):
    with pytest.raises(pgworld.DeadlockError, match="Rank 3 had already finished") as caught:
        world.exec("dist.barrier()\nif rank < 3: dist.all_reduce(torch.ones(2))")
    (call,) = caught.value.calls
    assert (call.ranks, call.op, call.sequence_number, call.line) == ((0, 1, 2), "all_reduce", 2, 2)
    assert (caught.value.waiting, caught.value.finished) == (dict.fromkeys(range(3), (3,)), (3,))
    assert_usable(world)


@pytest.mark.parametrize(
    ("source", "report"),
    [
        ("dist.send(torch.ones(1), (rank + 1) % 4)", "They wait in a cycle"),
        ("rank or dist.new_group([0, 1])", "Every rank must call new_group"),
        (
            "rank or dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()",
            "waiting for ranks 1-3",
        ),
    ],
)
def test_deadlocks_of_other_kinds(world, source, report):
    with pytest.raises(pgworld.DeadlockError, match=report):
        world.exec(source)
    assert world.exec("dist.get_world_size(dist.new_group())") == [SIZE] * SIZE


def test_a_timeout_shows_where_ranks_were(host):
    with pgworld.World(SIZE, host=host, timeout=1) as world, pytest.raises(pgworld.RunTimeoutError) as caught:
        world.exec("import time\nif rank == 0: time.sleep(600)\ndist.barrier()")
    assert "time.sleep(600)" in caught.value.stacks[0]
    assert "dist.barrier()" in caught.value.stacks[1]


def test_an_interrupt_unwinds_ranks_and_keeps_their_variables(world):
    world["caller"] = os.getpid()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.ExitStack() as stack, pytest.raises(KeyboardInterrupt):
        stack.callback(signal.signal, signal.SIGINT, previous)
        world.exec("""
            import os, signal, time
            kept = rank
            dist.barrier()
            if rank == 0:
                os.kill(caller, signal.SIGINT)
                time.sleep(600)
            dist.barrier()
        """)
    assert world["kept"] == RANKS
    assert_usable(world)
