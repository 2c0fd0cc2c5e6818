import pytest
import torch
import torch.distributed as dist
from support.pictures import call, forward_pipeline

import pgworld
from pgworld.trace import Trace
from pgworld.trace.matching import match
from pgworld.trace.replay import replay


@pytest.mark.parametrize(("stages", "batches"), [(2, 1), (4, 4), (4, 12), (8, 3)])
def test_a_pipelines_bubble_is_the_textbooks(stages, batches):
    records, worked = forward_pipeline(stages, batches)
    trace = Trace(records, stages, worked=worked)
    assert trace.idle() == pytest.approx(dict.fromkeys(range(stages), (stages - 1) / (batches + stages - 1)))
    assert [replay(trace).work[rank][0][0] for rank in range(stages)] == list(range(stages))


def test_stages_that_really_took_turns_start_one_after_another():
    def stage():
        rank, x = dist.get_rank(), torch.ones(4)
        for _ in range(3):
            if rank > 0:
                dist.recv(x, rank - 1)
            if rank < 3:
                dist.send(x + 1, rank + 1)

    with pgworld.World(4) as world:
        world.run(stage)
    trace, played = world.trace, replay(world.trace, trim=False)
    assert [[trace[index].op for index in parts] for parts in played.matched] == [["send", "recv"]] * 9
    assert all(played.issued[send] <= played.taken[receive] for send, receive in played.matched)
    firsts = [next(played.taken[i] for i, r in enumerate(trace) if r.rank == rank) for rank in (1, 2, 3)]
    assert firsts[0] < firsts[1] < firsts[2]


def test_a_collective_waits_for_the_last_rank_and_a_straggler_is_not_trimmed():
    trace = Trace([call(rank, "barrier", 50.0 if rank == 2 else 1.0) for rank in range(4)], 4)
    assert trace.idle(trim=False) == pytest.approx({0: 0.98, 1: 0.98, 2: 0, 3: 0.98})
    assert replay(trace).duration == 49


def test_work_between_an_asynchronous_call_and_its_wait_overlaps():
    early, late = call(0, "all_reduce", 1.0, wait=4.0), call(1, "all_reduce", 5.0)
    played = replay(Trace([early, late], 2), trim=False)
    assert played.work[0] == [(0, 1), (1, 4)]
    assert (played.waited_from, played.taken) == ({0: 4}, [5, 5])


def test_the_first_ranks_warm_up_is_shortened_and_marked():
    records = [call(r, "barrier", step + 100.0 * (r == 0), number=step) for step in (1, 2) for r in range(4)]
    trace = Trace(records, 4)
    played = replay(trace)
    assert (played.shortened, played.really, played.duration) == ({0: [(0, 3)]}, {0: [100]}, 4)
    assert replay(trace, trim=False).duration == 102
    assert "shortened" in trace.timeline().text and "shortened" not in trace.timeline(trim=False).text


def test_smoothing_hides_a_hiccup_but_not_a_slow_rank():
    times = {0: [1, 2, 3, 13, 14], 1: [2, 4, 6, 8, 10]}
    trace = Trace([call(r, "barrier", at, number=n) for r in times for n, at in enumerate(times[r])], 2)
    assert trace.idle(trim=False, smooth=True) == {0: 0.5, 1: 0}


def test_runs_follow_one_another():
    records = [call(rank, "barrier", 1.0 + rank, run=run) for run in (1, 2) for rank in (0, 1)]
    assert replay(Trace(records, 2), trim=False).issued == [1, 2, 3, 4]


def test_a_deadlocked_run_can_be_drawn():
    with pgworld.World(2) as world, pytest.raises(pgworld.DeadlockError):
        world.run(lambda: dist.recv(torch.empty(1), 1 - dist.get_rank()))
    assert "2 recv" in world.trace.timeline().text and world.trace.timeline().png
    crossed = [call(r, op, at, peer=1 - r) for op, at in (("send", 1.0), ("recv", 2.0)) for r in (0, 1)]
    assert min(replay(Trace(crossed, 2), trim=False).issued) == 1


def test_groups_of_one_name_are_kept_apart():
    pairs = [call(rank, "barrier", 1.0, members=(rank % 2, rank % 2 + 2), group="dp") for rank in range(4)]
    assert match(pairs + pairs) == [[0, 2], [1, 3], [4, 6], [5, 7]]


def test_messages_pair_by_tag_and_from_the_end_of_a_cut_trace():
    sends = [call(0, "send", 1.0, peer=1, tag=tag) for tag in (1, 2)]
    receives = [call(1, "recv", 1.0, peer=0, tag=tag) for tag in (2, 1)]
    assert match(sends + receives) == [[0, 3], [1, 2]]
    assert match([receives[1], sends[0], receives[1]], cut_short=True) == [[0], [1, 2]]
