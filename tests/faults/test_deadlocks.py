import datetime
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support.faults import fault_of
from support.models import WIDTH, network

import pgworld
from pgworld import DeadlockError


def test_ranks_that_have_finished_are_named():
    def main():
        group = dist.new_group([0, 2, 3], group_desc="readers")
        if dist.get_rank() in (0, 2):
            dist.all_reduce(torch.ones(1), group=group)  # here

    error = fault_of(main, DeadlockError, 4)
    assert (error.waiting, error.finished, error.cycle) == ({0: (3,), 2: (3,)}, (1, 3), ())
    assert "collective 1 of group readers (ranks 0,2-3), waiting for rank 3" in str(error)
    assert "Ranks 1,3 had already finished" in str(error)


@pytest.mark.parametrize("size", [3, 256])
def test_a_ring_of_sends(size):
    def main():
        dist.send(torch.ones(1), (dist.get_rank() + 1) % dist.get_world_size())  # here

    error = fault_of(main, DeadlockError, size)
    assert error.cycle == tuple(range(size)) and "isend" in str(error) and len(str(error).splitlines()) < 10


def test_a_cycle_across_groups():
    def main():
        groups = [dist.new_group(pair) for pair in ([0, 1], [1, 2], [0, 2])]
        dist.barrier(groups[dist.get_rank()])  # here

    error = fault_of(main, DeadlockError, 3)
    assert error.cycle == (0, 1, 2) and len({call.group for call in error.calls}) == 3


def test_tags_that_never_meet():
    def main():
        dist.recv(torch.ones(1), 0, tag=1) if dist.get_rank() else dist.send(torch.ones(1), 1, tag=2)  # here

    assert "same tag" in str(fault_of(main, DeadlockError))


def test_a_group_that_one_rank_makes_alone():
    def main():
        dist.get_rank() or dist.new_group([0, 1])  # here

    assert "must call new_group" in str(fault_of(main, DeadlockError))


def test_a_key_that_nobody_sets():
    def main():
        dist.distributed_c10d._get_default_store().get("address")  # here

    assert "waits for 'address' in the store" in str(fault_of(main, DeadlockError))


@pytest.mark.torch_facing
@pytest.mark.parametrize("hooked", [False, True])
def test_uneven_batches_under_ddp(hooked):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def main():
        model = torch.nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=1e-4)
        hooked and model.register_comm_hook(None, fp16_compress_hook)
        for _ in range(3 + dist.get_rank()):
            model(torch.ones(WIDTH)).sum().backward()  # here

    error = fault_of(main, DeadlockError)
    assert "uneven batches" in str(error) and error.finished == (0,)


def test_a_collective_on_some_of_the_ranks():
    with pgworld.World(3) as world, pytest.raises(DeadlockError, match="not run on ranks 1-2"):
        world.exec("dist.barrier()", ranks=0)


@pytest.mark.world(2)
def test_a_wait_with_its_own_timeout_raises_in_the_rank(rank):
    if rank == 0:
        work = dist.irecv(torch.ones(1), 1)
        with pytest.raises(RuntimeError, match="timed out: rank 1"):
            work.wait(datetime.timedelta(hours=1))
    dist.barrier()
    dist.send(torch.ones(1), 0) if rank else work.wait()


def test_monitored_barrier_names_the_absent():
    with pytest.raises(DeadlockError, match="rank 2"):
        pgworld.run(lambda: dist.get_rank() == 2 or dist.monitored_barrier(), world_size=3)


@pytest.mark.parametrize("stop", ["builtin", "dist"])
def test_the_other_ranks_hold_still_at_a_breakpoint(stop, tmp_path):

    script = tmp_path / "debugged.py"
    script.write_text(
        "import pgworld, torch.distributed as dist\n"
        "def main(events):\n"
        "    secret = 40 + dist.get_rank()\n"
        + {"builtin": "    dist.get_rank() or breakpoint()\n", "dist": "    dist.breakpoint(0)\n"}[stop]
        + "    events.append(secret)\n"
        "    dist.barrier()\n"
        "events = []\n"
        "pgworld.run(main, events, world_size=2, timeout=2)\n"
        "print('done', sorted(events))\n"
    )
    commands = ["up"] * (stop == "dist") + [
        "import time; time.sleep(2.2)",
        "print('seen', secret, events)",
        "continue",
    ]
    result = subprocess.run(
        [sys.executable, script],
        input="\n".join(commands) + "\n",
        text=True,
        capture_output=True,
        timeout=120,
    )
    assert "seen 40 []" in result.stdout and "done [40, 41]" in result.stdout, result.stderr


def test_a_program_may_give_up_after_its_own_timeout():
    def main():
        store, short = dist.distributed_c10d._get_default_store(), datetime.timedelta(seconds=5)
        with pytest.raises(RuntimeError, match="timed out"):
            dist.irecv(torch.ones(1), 1 - dist.get_rank()).wait(short)
        store.set_timeout(short)
        with pytest.raises(dist.DistStoreError):
            store.get("never set")
        return dist.get_world_size()

    assert pgworld.run(main, world_size=2) == [2, 2]
