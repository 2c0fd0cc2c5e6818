import pytest
import torch
import torch.distributed as dist

import pgworld

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")


def data(size):
    return torch.ones(size, dtype=torch.uint8)


def on_root(tensors):
    return tensors if dist.get_rank() == 1 else None


def uneven_all_to_all():
    rank = dist.get_rank()
    dist.all_to_all_single(data(4 * rank), data(6), [rank] * 4, [0, 1, 2, 3])


def message():
    if (rank := dist.get_rank()) in (0, 2):
        (dist.recv if rank else dist.send)(data(100), 2 - rank)


# The call, then each rank's bytes sent, bytes received and steps.
CASES = {
    "all_reduce": (lambda: dist.all_reduce(data(100)), [150] * 4, [150] * 4, [6] * 4),
    "all_gather": (
        lambda: dist.all_gather([data(10) for _ in range(4)], data(10)),
        [30] * 4,
        [30] * 4,
        [3] * 4,
    ),
    "all_gather_into_tensor": (
        lambda: dist.all_gather_into_tensor(data(40), data(10)),
        [30] * 4,
        [30] * 4,
        [3] * 4,
    ),
    "uneven all_gather": (
        lambda: dist.all_gather([data(size) for size in (1, 2, 3, 4)], data(dist.get_rank() + 1)),
        *([8, 7, 6, 9], [9, 8, 7, 6], [3] * 4),
    ),
    "reduce_scatter": (lambda: dist.reduce_scatter_tensor(data(10), data(40)), [30] * 4, [30] * 4, [3] * 4),
    "broadcast": (lambda: dist.broadcast(data(8), 1), [0, 8, 8, 8], [8, 0, 8, 8], [3] * 4),
    "reduce": (lambda: dist.reduce(data(8), 1), [8, 0, 8, 8], [8, 8, 0, 8], [3] * 4),
    "gather": (
        lambda: dist.gather(data(8), on_root([data(8) for _ in range(4)]), 1),
        *([8, 0, 8, 8], [0, 24, 0, 0], [1, 3, 1, 1]),
    ),
    "scatter": (
        lambda: dist.scatter(data(8), on_root([data(8) for _ in range(4)]), 1),
        *([0, 24, 0, 0], [8, 0, 8, 8], [1, 3, 1, 1]),
    ),
    "all_to_all": (uneven_all_to_all, [6, 5, 4, 3], [0, 3, 6, 9], [3] * 4),
    "send": (message, [100, 0], [0, 100], [1, 1]),
    "barrier": (lambda: dist.barrier(), [0] * 4, [0] * 4, [2] * 4),
}


@pytest.fixture(scope="module")
def world():
    with pgworld.World(4) as world:
        yield world


@pytest.mark.parametrize("name", CASES)
def test_the_documented_formulas(world, name):
    function, sent, received, steps = CASES[name]
    world.run(lambda: (function(), function()))
    trace = world.trace.last()
    estimate = trace.estimate(latency=1000, bandwidth=0.5)
    assert list(estimate.bytes_sent.values()) == [2 * size for size in sent]
    assert list(estimate.bytes_received.values()) == [2 * size for size in received]
    assert list(estimate.seconds.values()) == [
        2 * (1000 * count + 2 * max(sizes)) for count, *sizes in zip(steps, sent, received)
    ]
    between = trace.bytes_between()
    for end, totals in enumerate((estimate.bytes_sent, estimate.bytes_received)):
        assert {r: sum(size for pair, size in between.items() if pair[end] == r) for r in totals} == totals


def test_each_group_can_have_its_own_network(world):
    def step():
        dist.all_reduce(data(100), group=dist.new_subgroups(2, group_desc="node")[0])
        dist.all_reduce(data(100))

    world.run(step)
    trace = world.trace.last()
    assert trace.estimate(latency=0, bandwidth={"node": 100, "default": 10}).seconds[3] == 1 + 15
    assert trace.where(group="node").bytes_between() == dict.fromkeys([(0, 1), (1, 0), (2, 3), (3, 2)], 100)
    with pytest.raises(pgworld.UsageError, match="no entry for group 'default'"):
        trace.estimate(latency=0, bandwidth={"node": 100})


@pytest.mark.parametrize(
    "bad", [{"bandwidth": 0}, {"latency": -1}, {"latency": "5us"}, {"latency": float("nan")}]
)
def test_a_network_that_cannot_be(world, bad):
    with pytest.raises(pgworld.UsageError, match=f"{next(iter(bad))} must be a positive number of"):
        world.trace.estimate(**{"latency": 1e-6, "bandwidth": 1e9, **bad})


def test_two_ranks_stand_for_thousands():
    with pgworld.World(4096, backend="fake", ranks=[0, 4095]) as world:
        world.run(lambda: dist.all_reduce(data(4096_000)))
    estimate = world.trace.estimate(latency=1e-6, bandwidth=1e9)
    assert estimate.bytes_sent == {0: 8190_000, 4095: 8190_000}
    assert estimate.seconds[0] == pytest.approx(2 * 8190e-6)
    assert "Estimate: about 16.4 ms" in repr(estimate) and "not a measurement" in estimate._repr_html_()
    assert world.trace.traffic().data["bytes"] == {(0, 1): 8190_000, (4095, 0): 8190_000}
