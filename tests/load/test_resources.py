"""Memory, threads and descriptors stay flat, and worlds keep out of each other's way."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from support.models import fit, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import pgworld
from pgworld.collectives import transfer

MIB = 1 << 20


def usage():
    gc.collect()
    process = psutil.Process()
    return threading.active_count(), process.num_fds(), len(gc.get_objects()), process.memory_info().rss


def assert_flat(before, after):
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 1000 and after[3] - before[3] < 16 * MIB


def short_job():
    mesh = init_device_mesh("cpu", (2, 2))
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    tensor = distribute_tensor(torch.ones(4), mesh, [Shard(0), Replicate()])
    return (tensor + 1).full_tensor().sum().item()


def test_one_world_after_another(scale):
    def run(count):
        assert all(pgworld.run(short_job) == [8] * 4 for _ in range(count))
        return usage()

    assert_flat(run(20), run(scale(100, 2000)))


def test_many_collectives_in_one_world(scale):
    from torch.distributed import _functional_collectives as functional

    def communicate(count):
        tensor, peer = torch.zeros(1), 1 - dist.get_rank()
        for _ in range(count // 4):
            dist.all_reduce(tensor)
            dist.broadcast(tensor, 0, async_op=True).get_future().wait()
            functional.all_reduce(tensor, "sum", dist.group.WORLD).wait()
            dist.recv(tensor, peer) if peer else dist.send(tensor, peer)

    with pgworld.World(2, trace_limit=1000) as world:
        world.run(communicate, 2000)
        before = usage()
        world.run(communicate, scale(10_000, 1_000_000))
        assert_flat(before, usage())
        assert len(world.trace) == 1000


def test_a_rank_costs_under_a_megabyte():
    pgworld.run(dist.barrier)
    before = psutil.Process().memory_info().rss
    with pgworld.World(512) as world:
        world.run(lambda: dist.all_reduce(torch.ones(1)))
        assert psutil.Process().memory_info().rss - before < 512 * MIB / 2


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "all_gather", "reduce_scatter", "all_to_all"])
@pytest.mark.parametrize("count", [1 << 10, 1 << 20])
def test_a_collective_makes_at_most_one_temporary(name, count, monkeypatch):
    monkeypatch.setattr(transfer, "_set_profiled", bool)  # Moving data is normally hidden from profilers.

    def main():
        whole, other, piece = torch.ones(4 * count), torch.ones(4 * count), torch.ones(count)
        action = {
            "all_reduce": lambda: dist.all_reduce(whole, dist.ReduceOp.AVG),
            "reduce": lambda: dist.reduce(whole, 3),
            "all_gather": lambda: dist.all_gather_into_tensor(whole, piece),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(piece, whole),
            "all_to_all": lambda: dist.all_to_all_single(other, whole),
        }[name]
        if dist.get_rank() < 3:
            return action()
        # The last rank to arrive moves the data.
        with torch.profiler.profile(profile_memory=True) as profile:
            action()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    allocated = pgworld.run(main)[3]
    assert allocated <= 16 * count + 64
    assert allocated or name != "reduce", "a reduce to the last rank needs one, so the measure is blind"


def training():
    return fit(DistributedDataParallel(network(dropout=0.3)), 10), torch.rand(()).item()


def test_worlds_side_by_side_and_on_several_threads():
    expected = {size: pgworld.run(training, world_size=size) for size in (2, 3, 4)}
    with pgworld.World(2) as small, pgworld.World(3) as large:
        assert (small.run(training), large.run(training), small.run(training)) == (
            expected[2],
            expected[3],
            expected[2],
        )
    meeting = threading.Barrier(3, timeout=120)

    def meet_and_train():
        dist.get_rank() or meeting.wait()  # So all three runs are under way at once.
        return training()

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda size: pgworld.run(meet_and_train, world_size=size), expected)
        assert list(results) == list(expected.values())


def test_results_and_order_repeat_on_a_busy_machine(scale):
    def run():
        events = []

        def main():
            square = torch.randn(300, 300)
            for _ in range(scale(2, 20)):
                for _ in range(20):
                    square = (square @ torch.randn(300, 300)).tanh()
                events.append(dist.get_rank())
                dist.all_reduce(square)
            return square.sum().item()

        return pgworld.run(main, schedule=5), events

    expected = run()
    hogs = [
        subprocess.Popen([sys.executable, "-c", "for _ in range(10**10): pass"])
        for _ in range(2 * psutil.cpu_count())
    ]
    try:
        assert run() == expected
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def test_python_exits_silently_with_a_world_open():
    program = """if True:
        import pgworld, threading, time
        from concurrent.futures import ThreadPoolExecutor
        world = pgworld.World(3)
        world.exec('''
            import threading, time
            from concurrent.futures import ThreadPoolExecutor
            work = dist.irecv(torch.ones(1), (rank + 1) % 3)
            threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
            threading.Thread(target=time.sleep, args=(0.1,)).start()
            pool = ThreadPoolExecutor(1)
            pool.submit(int).result()
        ''')
        try:
            with pgworld.World(2) as failed:
                failed.exec("import torch.distributed._functional_collectives as f")
                failed.exec("unused = f.all_reduce(torch.ones(1), 'sum', dist.group.WORLD); 1 / rank")
        except ZeroDivisionError:
            pass
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_an_untested_torch_gets_one_warning():
    program = "import torch, pgworld; torch.__version__ = type(torch.__version__)('2.17.0'); "
    program += "pgworld.run(int); pgworld.run(int)"
    result = subprocess.run(
        [sys.executable, "-Walways", "-c", program], capture_output=True, text=True, timeout=100
    )
    assert result.stderr.count("pgworld is tested with torch 2.11 to 2.16, and this is 2.17.0") == 1


AFTER_LARGE_WORK = """
import os, time, psutil, torch, pgworld

def ranks():
    return pgworld.run(torch.distributed.get_rank, world_size=2)

torch.set_num_threads(2)
alone = psutil.Process().num_threads()
torch.ones(1 << 22).add_(1)
assert psutil.Process().num_threads() > alone
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP's teams are ended")
@pytest.mark.parametrize(
    "then",
    [
        "assert ranks() == [0, 1]\nwhile psutil.Process().num_threads() > alone: time.sleep(0.01)",
        "if not os.fork(): os._exit(ranks() != [0, 1])\nassert os.wait()[1] == 0",
    ],
    ids=["its idle workers end", "a forked child does not wait for them"],
)
def test_a_world_after_large_work_in_the_caller(then):
    subprocess.run([sys.executable, "-c", AFTER_LARGE_WORK + then], check=True, timeout=50)
