import pytest
import torch
import torch.distributed as dist

import pgworld
from pgworld.testing import Collective, assert_collectives

pytestmark = pytest.mark.world(2)


def communicate():
    dist.all_reduce(torch.ones(4))
    dist.broadcast(torch.ones(2, dtype=torch.int64), 1)
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)


@pytest.mark.parametrize(
    ("calls", "counts"),
    [
        (["all_reduce", "broadcast", "all_reduce"], {}),
        ([["AllReduce", "dist.broadcast", dist.all_reduce]], {}),
        ([], {"broadcast": 1, "all_reduce": 2, "barrier": 0}),
        ([{"broadcast": 1, "all_reduce": 2}], {}),
        (
            [
                Collective("all_reduce", shape=[4], dtype=torch.float32, bytes=16, members=range(2)),
                Collective("broadcast", root=1, dtype="int64"),
                Collective("all_reduce", reduce_op=dist.ReduceOp.MAX),
            ],
            {},
        ),
    ],
)
def test_ways_to_say_what_is_expected(calls, counts):
    dist.barrier()
    with assert_collectives(*calls, **counts) as records:
        communicate()
    assert [(record.rank, len(record.members)) for record in records] == [(dist.get_rank(), 2)] * 3


@pytest.mark.parametrize(
    ("calls", "counts", "message"),
    [
        ([], {}, "call 1: expected nothing more, issued all_reduce"),
        (["all_reduce", "all_reduce", "broadcast"], {}, "call 2: expected all_reduce, issued broadcast"),
        (
            ["all_reduce", "broadcast", "all_reduce", "barrier"],
            {},
            "call 4: expected barrier, issued nothing",
        ),
        ([Collective("all_reduce", shape=5)], {}, r"shape=\(5,\)\), issued all_reduce\(shape=\(4,\)"),
        ([], {"all_reduce": 1, "broadcast": 1}, "^expected 1 all_reduce, issued 2\n"),
        ([], {"all_reduce": 2}, "expected 0 broadcast, issued 1"),
    ],
)
def test_a_difference_is_named_with_its_line(calls, counts, message):
    with pytest.raises(AssertionError, match=message) as caught, assert_collectives(*calls, **counts):
        communicate()
    assert "test_assert_collectives.py:" in str(caught.value)


def test_ranks_may_expect_different_calls(rank):
    group = dist.new_group([1])
    expected = Collective("isend", peer=1, tag=3) if rank == 0 else Collective("recv", peer=0)
    with assert_collectives(expected, *[Collective("barrier", members=group) for _ in range(rank)]):
        with assert_collectives(expected):
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=3)
        if rank:
            dist.barrier(group)


def test_the_blocks_own_error_is_not_replaced():
    with pytest.raises(KeyError), assert_collectives("barrier"):
        raise KeyError


def test_bad_input():
    with pytest.raises(pgworld.UsageError, match="Did you mean 'all_reduce'"):
        assert_collectives("all_redcue")
    with pytest.raises(pgworld.UsageError, match="not both"):
        assert_collectives("barrier", all_reduce=1)
    with pytest.raises(pgworld.UsageError, match="whole number"):
        assert_collectives(all_reduce=-1)
