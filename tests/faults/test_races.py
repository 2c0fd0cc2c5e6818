import pytest
import torch
import torch.distributed as dist
from support.faults import fault_of

import pgworld
from pgworld import RaceError

WRITES = {
    "in place": (lambda: torch.ones(4), lambda tensor: tensor.mul_(2)),
    "large": (lambda: torch.ones(1 << 19), lambda tensor: tensor[-1].zero_()),
    "through data": (lambda: torch.ones(4), lambda tensor: tensor.data.zero_()),
    "through numpy": (lambda: torch.ones(4), lambda tensor: tensor.numpy().fill(7)),
    "a slice": (lambda: torch.ones(8)[2:4], lambda tensor: tensor.zero_()),
    "a column": (lambda: torch.ones(2, 2)[:, 0], lambda tensor: tensor.zero_()),
}


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("kind", WRITES)
def test_a_write_in_flight(kind, culprit):
    make, write = WRITES[kind]

    def main():
        work = dist.all_reduce(tensor := make(), async_op=True)  # here
        if dist.get_rank() == culprit:
            write(tensor)
        work.wait()

    assert fault_of(main, RaceError).ranks == (culprit,)


def test_a_send_buffer_that_is_reused_too_soon():
    def main():
        buffer = torch.zeros(1)
        if dist.get_rank() == 0:
            return [dist.recv(buffer, 1) for _ in range(2)]
        works = [dist.isend(buffer.fill_(step), 0) for step in range(2)]  # here
        return [work.wait() for work in works]

    fault_of(main, RaceError)


def dropped_collective():
    dist.all_reduce(torch.ones(1), async_op=True)  # here


def kept_but_never_waited():
    work = dist.irecv(torch.ones(1), 0) if dist.get_rank() else dist.send(torch.ones(1), 1)  # here
    return work is None


def completed_only_on_another_group():
    other = dist.new_group()
    dist.all_reduce(torch.ones(1), async_op=True)  # here
    dist.barrier(other)


@pytest.mark.parametrize(
    "program", [dropped_collective, kept_but_never_waited, completed_only_on_another_group]
)
def test_a_handle_that_nothing_completes(program):
    assert "dropped" in str(fault_of(program, RaceError))


def neighbouring_slices():
    flat, works = torch.zeros(6), []
    for piece in flat.chunk(3):
        works.append(dist.all_reduce(piece.fill_(1), async_op=True))
    works[-1].wait()  # A group's collectives end in order.
    return flat.sum().item() == 12


def twice_on_one_buffer():
    tensor = torch.ones(1)
    for work in [dist.all_reduce(tensor, async_op=True) for _ in range(2)]:
        work.wait()
    return tensor.item() == 4


def answered_message():
    tensor, peer = torch.ones(1), 1 - dist.get_rank()
    if dist.get_rank():
        dist.recv(tensor, peer)
        dist.send(tensor + 1, peer)
        return True
    dist.isend(tensor, peer)
    dist.recv(answer := torch.zeros(1), peer)
    return tensor.copy_(answer).item() == 2


def message_then_barrier():
    tensor = torch.full((1,), dist.get_rank() + 1.0)
    dist.recv(tensor, 0) if dist.get_rank() else dist.isend(tensor, 1)
    dist.barrier()
    return tensor.item() == 1


def write_after_polling():
    work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    while not work.is_completed():
        pass
    tensor.add_(1)
    return work.wait() and tensor.item() == 3


def unused_functional_result():
    from torch.distributed import _functional_collectives as functional

    return functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD) is not None


LEGAL = [
    neighbouring_slices,
    twice_on_one_buffer,
    answered_message,
    message_then_barrier,
    write_after_polling,
    unused_functional_result,
]


@pytest.mark.parametrize("program", LEGAL)
def test_no_false_alarm(program):
    for schedule in (None, *range(12)):
        assert pgworld.run(program, world_size=2, schedule=schedule) == [True, True]


def test_a_handle_may_be_kept_for_a_later_run():
    with pgworld.World(2) as world:
        world.exec("x = torch.ones(1); work = dist.all_reduce(x, async_op=True)", ranks=0)
        world.exec("x = torch.ones(1); dist.all_reduce(x)", ranks=1)
        assert world.exec("rank or work.wait(); x.item()") == [2, 2]
