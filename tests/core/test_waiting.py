"""A rank that waits, in whatever way, lets the others run, and goes on with its own state."""

import _thread
import asyncio
import itertools
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from time import sleep as unpatched_sleep

import pytest
import torch
import torch.distributed as dist

import pgworld
from pgworld.scheduler import stalls, supervisor


def lock(folder):
    held = threading.Lock()
    held.acquire()
    return held.acquire, held.release


def pipe(folder):
    reader, writer = os.pipe()
    return lambda: (select.select([reader], [], []), os.close(reader)), lambda: os.close(writer)


def channel(kind):
    return lambda folder: ((items := kind()).get, lambda: items.put(1))


def future(kind, wait):
    return lambda folder: (getattr(pending := kind(), wait), lambda: pending.set_result(1))


def polling(pause):
    def make(folder):
        def wait():
            while not (folder / "flag").exists():
                pause()

        return wait, (folder / "flag").touch

    return make


def child_process(folder):
    script = f"import os, time\nwhile not os.path.exists({str(folder / 'flag')!r}): time.sleep(0.01)"
    return lambda: subprocess.run([sys.executable, "-S", "-c", script]), (folder / "flag").touch


WAITS = {
    "event": lambda folder: ((event := threading.Event()).wait, event.set),
    "lock": lock,
    "pipe": pipe,
    "queue": channel(queue.Queue),
    "simple queue": channel(queue.SimpleQueue),
    "future": future(Future, "result"),
    "torch future": future(torch.futures.Future, "wait"),
    "sleeping": polling(lambda: time.sleep(0.001)),
    "sleeping unseen": polling(lambda: unpatched_sleep(0.2)),
    "short unseen sleeps": polling(lambda: unpatched_sleep(0.0005)),
    "asyncio": polling(lambda: asyncio.run(asyncio.sleep(0.05))),
    "spinning": polling(lambda: None),
    "file store": lambda folder: (
        lambda: (store := dist.FileStore(str(folder / "store"))).get("key") and store,
        lambda: dist.FileStore(str(folder / "store")).set("key", "1"),
    ),
    "child process": child_process,
}


@pytest.mark.torch_facing
@pytest.mark.parametrize("kind", WAITS)
def test_a_waiting_rank_gives_up_its_turn_and_keeps_its_state(kind, tmp_path):
    wait, release = WAITS[kind](tmp_path)

    def main():
        rank = dist.get_rank()
        torch.manual_seed(rank)
        os.environ["MINE"] = str(rank)
        release() if rank else wait()
        seen = [(os.environ["MINE"], torch.initial_seed()) for _ in range(2000)]
        dist.barrier()
        return set(seen)

    assert pgworld.run(main, world_size=2, timeout=60) == [{("0", 0)}, {("1", 1)}]


@pytest.mark.world(3)
def test_a_ranks_threads_belong_to_it(rank):
    from torch.distributed import _functional_collectives as functional

    def work(group):
        return dist.get_rank(), os.environ["RANK"], functional.all_reduce(torch.ones(1), "sum", group).item()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work, dist.group.WORLD).result() == (rank, str(rank), 3)
        # The thread is older than this group.
        assert pool.submit(work, dist.new_group()).result() == (rank, str(rank), 3)


def test_a_thread_that_outlives_its_run_goes_on_in_the_next():
    with pgworld.World(2) as world:
        world.exec("import threading; go, x = threading.Event(), torch.ones(1)")
        world.exec(
            "thread = threading.Thread(target=lambda: (go.wait(), dist.all_reduce(x))); thread.start()"
        )
        assert world.exec("go.set(); thread.join(); x.item()") == [2, 2]


@pytest.mark.parametrize("way", ["result", "join", "sleep"])
def test_background_threads_run_while_the_caller_waits_for_them(way):
    def main():
        def work():
            time.sleep(0.05)
            dist.all_reduce(total := torch.ones(1))
            done.set_result(total.item())

        done, thread = Future(), threading.Thread(target=work)
        thread.start()
        return done, thread

    with pgworld.World(2) as world:
        for done, thread in world.run(main):
            if way == "join":
                thread.join()
            while way == "sleep" and not done.done():
                time.sleep(0.01)
            assert done.result() == 2


def test_closing_waits_for_threads_and_runs_exit_functions():
    import atexit

    events = []

    def main():
        rank = dist.get_rank()
        atexit.register(lambda: (dist.barrier(), events.append(("exit", rank))))
        threading.Timer(0.05, events.append, [("timer", rank)]).start()

    pgworld.run(main, world_size=2)
    assert sorted(events[:2]) == [("timer", 0), ("timer", 1)] and sorted(events[2:]) == [
        ("exit", 0),
        ("exit", 1),
    ]


def test_a_rank_that_the_callers_thread_wakes_is_not_deadlocked():
    event = threading.Event()
    threading.Timer(1, event.set).start()
    assert pgworld.run(lambda: (dist.get_rank() or event.wait(), dist.barrier())[0], world_size=2) == [
        True,
        1,
    ]


def test_a_long_silence_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "NOTICE_SECONDS", 0.05)
    pgworld.run(lambda: (dist.get_rank() or time.sleep(0.5), dist.barrier()), world_size=2)
    notice = capsys.readouterr().err
    assert (
        notice.count("Still waiting") == 1 and "rank 0  sleeps" in notice and "waiting for rank 0" in notice
    )


def in_a_pool(action):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(action).result()


def beside_an_idle_pool(action):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        action()


def beside_a_heartbeat(action):
    threading.Thread(target=lambda: [time.sleep(0.01) for _ in itertools.count()], daemon=True).start()
    action()


def by_polling(action):
    work = action(async_op=True)
    while not work.is_completed():
        time.sleep(0.001)


def through_a_future(action):
    action(async_op=True).get_future().then(print).wait()


@pytest.mark.parametrize(
    "way", [in_a_pool, beside_an_idle_pool, beside_a_heartbeat, by_polling, through_a_future]
)
def test_a_deadlock_is_found_behind_other_waits(way, monkeypatch):
    monkeypatch.setattr(stalls, "DAEMON_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(stalls, "POLLING_GRACE_SECONDS", 0.2)
    with pgworld.World(2, timeout=60) as world:
        with pytest.raises(pgworld.DeadlockError, match=r"barrier.*waiting for rank 1"):
            world.run(lambda: dist.get_rank() or way(dist.barrier))
        world.run(dist.barrier)


def loop_for_ever():
    for _ in itertools.count():
        pass


def swallow_everything():
    for _ in range(20):
        try:  # noqa: SIM105
            time.sleep(0.2)
        except BaseException:
            pass


STUCK = [
    loop_for_ever,
    lambda: time.sleep(600),
    lambda: unpatched_sleep(3),
    lambda: threading.Event().wait(600),
]


@pytest.mark.parametrize("stuck", [*STUCK, swallow_everything])
def test_a_timeout_shows_every_ranks_stack(stuck):
    def main():
        stuck() if dist.get_rank() == 2 else dist.barrier()

    with pgworld.World(3, timeout=0.3) as world:
        with pytest.raises(TimeoutError, match=r"(?s)ranks 0-1:.*dist.barrier\(\).*rank 2:") as caught:
            world.run(main)
        assert sorted(caught.value.stacks) == [0, 1, 2]
        assert world.run(lambda: dist.barrier() or dist.get_rank()) == [0, 1, 2]


@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="signals need the main thread"
)
@pytest.mark.parametrize("stuck", STUCK)
def test_an_interrupt_stops_every_rank(stuck):
    def main():
        dist.barrier()
        if dist.get_rank() == 0:
            _thread.interrupt_main()
        stuck()

    handler = signal.getsignal(signal.SIGINT)
    with pgworld.World(2) as world:
        world.exec("x = rank")
        with pytest.raises(KeyboardInterrupt):
            world.run(main)
        assert world.exec("dist.barrier(); x") == [0, 1]
    assert signal.getsignal(signal.SIGINT) is handler


def in_thread_pool(function):
    with ThreadPool(2) as pool:
        return pool.apply(function)


def in_bare_thread(function):
    results = queue.Queue()
    _thread.start_new_thread(lambda: results.put(function()), ())
    return results.get()


@pytest.mark.parametrize("run", [in_thread_pool, in_bare_thread])
def test_threads_that_are_started_in_other_ways_belong_to_their_rank(run):
    assert pgworld.run(lambda: run(dist.get_rank), world_size=3, timeout=60) == [0, 1, 2]
