"""Seeded interleavings, and generated programs under them."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.faults import still_works

import pgworld

SIZE = 4
GROUPS = ([0, 1, 2, 3], [0, 1], [1, 2, 3], [0, 3])
# What can be wrong with each kind of step, and the error for it.
BREAKS = {
    "all_reduce": ["skip", "count", "dtype", "op", "other", "write"],
    "broadcast": ["skip", "count", "dtype", "root", "other", "write"],
    "all_gather": ["skip", "count", "dtype", "other"],
    "barrier": ["skip", "other"],
    "message": ["skip", "count", "dtype", "write"],
}
ERRORS = {"skip": pgworld.DeadlockError, "write": pgworld.RaceError}
steps = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(list(BREAKS)),
        "group": st.integers(0, len(GROUPS) - 1),
        "root": st.integers(0, 1),
        "count": st.integers(1, 3),
        "waited after": st.none() | st.integers(0, 3),
    }
)


def taking_part(step):
    return GROUPS[step["group"]][: 2 if step["kind"] == "message" else None]


def issue(step, group, fault):
    """Returns the handle, if any, and the tensor that holds the result."""
    rank, members, kind = dist.get_rank(), taking_part(step), step["kind"]
    tensor = torch.full(
        (step["count"] + (fault == "count"),),
        rank + 1,
        dtype=torch.int32 if fault == "dtype" else torch.int64,
    )
    root = members[step["root"] ^ (fault == "root")]
    options = {"group": group, "async_op": step["waited after"] is not None or fault == "write"}
    if fault == "other":
        return dist.reduce(tensor, root, **options), tensor
    if kind == "all_reduce":
        return dist.all_reduce(
            tensor, dist.ReduceOp.MAX if fault == "op" else dist.ReduceOp.SUM, **options
        ), tensor
    if kind == "broadcast":
        return dist.broadcast(tensor, root, **options), tensor
    if kind == "all_gather":
        joined = tensor.repeat(len(members))
        return dist.all_gather_into_tensor(joined, tensor, **options), joined
    if kind == "barrier":
        return dist.barrier(**options), tensor
    return (dist.isend if rank == root else dist.irecv)(tensor, sum(members) - rank, group), tensor


def expected(step, rank):
    members, root = taking_part(step), taking_part(step)[step["root"]]
    values = {
        "all_reduce": [sum(members) + len(members)],
        "all_gather": [m + 1 for m in members],
        "barrier": [rank + 1],
    }
    return [value for value in values.get(step["kind"], [root + 1]) for _ in range(step["count"])]


def interpret(program, broken=(None, None, None)):
    rank, groups = dist.get_rank(), [dist.new_group(members) for members in GROUPS]
    results, waiting = {}, []
    for index, step in enumerate(program):
        fault = broken[2] if broken[:2] == (index, rank) else None
        if fault == "skip":
            break
        if rank in taking_part(step):
            work, results[index] = issue(step, groups[step["group"]], fault)
            if fault == "write":
                results[index].add_(100)
            waiting.append((index + (step["waited after"] or 0), work))
        for due, work in waiting:
            if work and due == index:
                work.wait()
    for _, work in waiting:
        work and work.wait()
    return {index: tensor.tolist() for index, tensor in results.items()}


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(steps, min_size=1, max_size=10), st.none() | st.integers(0, 999), st.data())
def test_legal_programs_pass_and_one_broken_call_is_named(program, schedule, data):
    index = data.draw(st.integers(0, len(program) - 1))
    rank, fault = (
        data.draw(st.sampled_from(taking_part(program[index]))),
        data.draw(st.sampled_from(BREAKS[program[index]["kind"]])),
    )
    with pgworld.World(SIZE, schedule=schedule, strict=data.draw(st.booleans())) as world:
        right = [
            {i: expected(step, r) for i, step in enumerate(program) if r in taking_part(step)}
            for r in range(SIZE)
        ]
        assert world.run(interpret, program) == right
        with pytest.raises(ERRORS.get(fault, pgworld.MismatchError)) as caught:
            world.run(interpret, program, (index, rank, fault))
        error = caught.value
        assert rank in error.ranks or any(rank in awaited for awaited in error.waiting.values())
        assert world.run(interpret, program) == right
        assert world.run(still_works) == [SIZE * SIZE] * SIZE


def order_of_senders():
    if dist.get_rank():
        return dist.send(torch.ones(1), 0)
    return tuple(dist.recv(torch.ones(1)) for _ in range(3))


def test_a_seed_picks_one_interleaving_and_seeds_cover_them_all():
    def orders():
        return [pgworld.run(order_of_senders, schedule=seed)[0] for seed in range(40)]

    assert pgworld.run(order_of_senders)[0] == (1, 2, 3)
    assert (first := orders()) == orders() and len(set(first)) == 6


def test_seeds_vary_when_an_asynchronous_transfer_happens():
    def main():
        work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
        early = tensor.item()
        work.wait()
        return early

    assert {max(pgworld.run(main, world_size=2, schedule=seed)) for seed in range(20)} == {1, 2}


def test_a_failure_names_its_seed():
    def main():
        assert order_of_senders() in (None, (1, 2, 3))

    def notes(seed):
        try:
            pgworld.run(main, schedule=seed)
        except AssertionError as error:
            return "\n".join(error.__notes__)

    seed = next(filter(notes, range(40)))
    assert f"schedule={seed}" in notes(seed)


def test_a_seed_repeats_whatever_ran_before():
    with pgworld.World(4, schedule=3) as world:
        assert {world.run(order_of_senders)[0] for _ in range(8)} == {
            pgworld.run(order_of_senders, schedule=3)[0]
        }
