import pytest
import torch
import torch.distributed as dist
from support.faults import still_works

import pgworld


def carry_on_without_rank_1():
    totals, group = [], None
    for _ in range(4):
        try:
            dist.all_reduce(total := torch.ones(1), group=group)
            totals.append(total.item())
        except dist.DistBackendError as error:
            totals.append("rank 1" in str(error))
            group = dist.new_group([0, 2], use_local_synchronization=True)
    return totals


@pytest.mark.parametrize("schedule", [None, 1, 2, 3])
def test_survivors_see_a_lost_peer_and_can_regroup(schedule):
    with pgworld.World(3, faults=[pgworld.Fail(rank=1, at=2)], schedule=schedule) as world:
        first, lost, last = world.run(carry_on_without_rank_1)
        assert first == last == [3, True, 2, 2] and isinstance(lost, pgworld.InjectedFault)
        assert world.run(still_works) == [9] * 3


@pytest.mark.parametrize("op", ["send", " ISend", "dist.send", dist.isend])
def test_a_loss_that_nobody_handles_ends_the_run(op):
    def main():
        dist.barrier()
        dist.recv(torch.ones(1), 0) if dist.get_rank() else dist.send(torch.ones(1), 1)

    with pgworld.World(2) as world:
        world.inject(pgworld.Fail(0, op=op))
        with pytest.raises(dist.DistBackendError, match="closed by peer"):
            world.run(main)
        world.run(main)


@pytest.mark.torch_facing
def test_a_loss_inside_ddp_reaches_the_peers_backward():
    def main():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        try:
            model(torch.ones(1)).backward()
        except RuntimeError as error:
            return "closed by peer" in str(error)

    assert pgworld.run(main, world_size=3, faults=pgworld.Fail(1, op="all_reduce")) == [True, False, True]


def test_a_delay_changes_who_comes_first():
    def main():
        return (
            dist.send(torch.ones(1), 0) if dist.get_rank() else [dist.recv(torch.ones(1)) for _ in range(2)]
        )

    assert pgworld.run(main, world_size=3, faults=[pgworld.Delay(1, seconds=0.2)])[0] == [2, 1]


@pytest.mark.parametrize("arguments", [{"at": 0}, {"op": "all_reduse"}])
def test_bad_faults_are_refused(arguments):
    with pytest.raises(pgworld.UsageError):
        pgworld.Fail(0, **arguments)
