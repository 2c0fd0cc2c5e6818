"""The memory backend against a plain model that holds every rank's tensor in one list."""

import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import pgworld

COMBINE = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.int16,
    torch.int64,
    torch.bool,
]
OPS = ["all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter", "reduce_scatter", "all_to_all"]


@st.composite
def cases(draw):
    members = draw(st.lists(st.integers(0, 4), min_size=1, unique=True).map(sorted))
    dtype = draw(st.sampled_from(DTYPES))
    return {
        "op": draw(st.sampled_from(OPS)),
        "members": members,
        "root": draw(st.integers(0, len(members) - 1)),
        "dtype": dtype,
        "reduce": draw(st.sampled_from(list(COMBINE)[: 4 if dtype.is_floating_point else 7])),
        "shape": draw(st.lists(st.integers(0, 3), max_size=3)),
        "strided": draw(st.booleans()),
        "asynchronous": draw(st.booleans()),
        "seed": draw(st.integers(0, 99)),
    }


def blocks_of(case):
    """`blocks[i][j]` is what member i has for member j."""
    count, generator = len(case["members"]), torch.Generator().manual_seed(case["seed"])
    return (3 * torch.randn(count, count, *case["shape"], generator=generator)).to(case["dtype"])


def model(case, me):
    blocks, op, root = blocks_of(case), case["op"], case["root"]
    fold = functools.partial(functools.reduce, COMBINE[case["reduce"]])
    return {
        "all_reduce": lambda: [fold(blocks[:, 0])],
        "reduce": lambda: [fold(blocks[:, 0]) if me == root else blocks[me, 0]],
        "broadcast": lambda: [blocks[root, 0]],
        "all_gather": lambda: list(blocks[:, 0]),
        "gather": lambda: list(blocks[:, 0]) if me == root else [],
        "scatter": lambda: [blocks[root, me]],
        "reduce_scatter": lambda: [fold(blocks[:, me])],
        "all_to_all": lambda: list(blocks[:, me]),
    }[op]()


def perform(case):
    group = dist.new_group(case["members"])
    if dist.get_rank() not in case["members"]:
        return None
    me, root, op = dist.get_rank(group), case["members"][case["root"]], case["op"]
    at_root, reduce = me == case["root"], getattr(dist.ReduceOp, case["reduce"])

    def laid_out(block):
        return torch.stack([block, block], -1)[..., 1] if case["strided"] else block.clone()

    mine = [laid_out(block) for block in blocks_of(case)[me]]
    empty = [laid_out(torch.zeros_like(block)) for block in mine]
    arguments, results = {
        "all_reduce": ((mine[0], reduce), mine[:1]),
        "reduce": ((mine[0], root, reduce), mine[:1]),
        "broadcast": ((mine[0], root), mine[:1]),
        "all_gather": ((empty, mine[0]), empty),
        "gather": ((mine[0], empty if at_root else None, root), empty if at_root else []),
        "scatter": ((empty[0], mine if at_root else None, root), empty[:1]),
        "reduce_scatter": ((empty[0], mine, reduce), empty[:1]),
        "all_to_all": ((empty, mine), empty),
    }[op]
    work = getattr(dist, op)(*arguments, group=group, async_op=case["asynchronous"])
    assert not case["asynchronous"] or work.wait()
    return results


@pytest.fixture(scope="module")
def five_ranks():
    with pgworld.World(5) as world:
        yield world


@settings(max_examples=400, derandomize=True, deadline=None)
@given(cases())
def test_results_are_bit_for_bit_those_of_rank_order(five_ranks, case):
    results = five_ranks.run(perform, case)
    assert len(results) == 5
    for me, rank in enumerate(case["members"]):
        torch.testing.assert_close(results[rank], model(case, me), rtol=0, atol=0, equal_nan=True)


@pytest.mark.world(3)
@pytest.mark.parametrize("count", [5, 700_001])
def test_large_and_small_messages_agree_with_the_model(rank, count):
    data = torch.randn(3, 3 * count, generator=torch.Generator().manual_seed(0))
    total, mine = data[0] + data[1] + data[2], slice(rank * count, (rank + 1) * count)
    reduced, at_root, piece, joined = (
        data[rank].clone(),
        data[rank].clone(),
        torch.empty(count),
        torch.empty(3 * count),
    )
    dist.all_reduce(reduced)
    dist.reduce(at_root, 2)
    dist.reduce_scatter_tensor(piece, data[rank])
    dist.all_gather_into_tensor(joined, piece)
    assert torch.equal(reduced, total) and torch.equal(piece, total[mine]) and torch.equal(joined, total)
    assert torch.equal(at_root, total if rank == 2 else data[rank])


@pytest.mark.torch_facing
@pytest.mark.world(3)
def test_premul_sum_and_average(rank):
    scaled, by_tensor, mean = torch.ones(2), torch.ones(1), torch.tensor([rank * 5])
    dist.all_reduce(scaled, dist._make_nccl_premul_sum(rank + 0.5))
    source = torch.ones(3)
    dist.reduce_scatter_tensor(by_tensor, source, dist._make_nccl_premul_sum(torch.tensor([2.0])))
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert (scaled.tolist(), by_tensor.item(), source.tolist(), mean.item()) == ([4.5, 4.5], 6, [1, 1, 1], 5)


@pytest.mark.world(2)
def test_aliased_inputs_and_outputs(rank):
    swapped, split, joined = (torch.arange(4.0) + 10 * rank for _ in range(3))
    dist.all_to_all_single(swapped, swapped)
    dist.reduce_scatter_tensor(split[:2], split)
    dist.all_gather_into_tensor(joined, joined[1:3])
    assert swapped.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
    assert split[:2].tolist() == [[10, 12], [14, 16]][rank]
    assert joined.tolist() == [1, 2, 11, 12]


@pytest.mark.world(2)
def test_tensors_that_autograd_or_inference_mode_guard(rank):
    weight = torch.full((2,), rank + 1.0, requires_grad=True)
    with torch.inference_mode():
        frozen = torch.ones(2)
    loss = weight.square().sum()
    dist.broadcast(weight, 0)
    dist.all_reduce(frozen, async_op=True).wait()
    loss.backward()
    assert (weight.tolist(), frozen.tolist()) == ([1, 1], [2, 2])


@pytest.mark.world(2)
def test_a_meaningless_reduction_is_refused():
    with pytest.raises(pgworld.UsageError, match="BAND has no meaning"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)


def test_asynchronous_calls_return_at_once_and_sends_wait():
    events = []

    def main():
        rank, tensor = dist.get_rank(), torch.ones(1)
        work = dist.all_reduce(tensor, async_op=True)
        events.append((rank, "issued", tensor.item()))
        work.wait()
        events.append((rank, "receiving")) if rank else dist.send(tensor, 1)
        dist.recv(tensor, 0) if rank else events.append((rank, "sent"))
        return work.result()[0] is tensor

    assert pgworld.run(main, world_size=2) == [True, True]
    assert events == [(0, "issued", 1), (1, "issued", 2), (1, "receiving"), (0, "sent")]


@pytest.mark.torch_facing
@pytest.mark.world(2)
def test_finished_calls_let_go_of_their_tensors():
    from torch.distributed import _functional_collectives as functional

    # The first imports torch's compiler, which leaves its callers' frames in a cycle.
    functional.all_gather_tensor(torch.ones(2), 0, dist.group.WORLD).wait()
    gc.disable()
    tensors = [torch.ones(2) for _ in range(4)]
    references = list(map(weakref.ref, tensors))
    dist.all_reduce(tensors.pop())
    dist.all_reduce(tensors.pop(), async_op=True).wait()
    dist.all_reduce(tensors.pop(), async_op=True).get_future().wait()
    functional.all_gather_tensor(tensors.pop(), 0, dist.group.WORLD).wait()
    dist.barrier()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.torch_facing
def test_the_caller_can_use_results_that_no_rank_waited_for():
    from torch.distributed import _functional_collectives as functional

    def main():
        tensor = torch.ones(1)
        return functional.all_reduce(tensor, "sum", dist.group.WORLD), dist.all_reduce(tensor, async_op=True)

    results = pgworld.run(main, world_size=2)
    gc.collect()
    for pending, work in results:
        assert work.wait() and (pending + 1).item() == 3 and work.result()[0].item() == 2


@pytest.mark.parametrize("backend", ["memory", "gloo"])
@pytest.mark.parametrize(
    "rows", [[[2, 2, 2]] * 3, [[2, 2, 2], [2, 1, 0], [2, 3, 1]], [[0, 0, 0], [0, 1, 2], [0, 0, 0]]], ids=str
)
def test_all_to_all_where_all_or_only_some_ranks_split_evenly(backend, rows):
    def piece(source, destination):
        return torch.full((rows[source][destination], 2), 10.0 * source + destination)

    def exchange():
        me = dist.get_rank()
        expected = [piece(source, me) for source in range(3)]
        output, own = torch.empty_like(torch.cat(expected)), torch.cat([piece(me, to) for to in range(3)])
        dist.all_to_all_single(output, own, list(map(len, expected)), rows[me])
        return torch.equal(output, torch.cat(expected))

    with pgworld.World(3, backend=backend) as world:
        assert world.run(exchange) == [True] * 3
    assert [record.input_bytes for record in world.trace] == [tuple(8 * n for n in row) for row in rows]
    assert [record.output_bytes for record in world.trace] == [tuple(8 * n for n in c) for c in zip(*rows)]
