import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.hosts import eventually, is_running, run_to_end

import pgworld
from pgworld.errors import RankExitError
from pgworld.hosts import supervised

SUM = "total = torch.ones(1)\ndist.all_reduce(total)\ntotal.item()"


@pytest.mark.parametrize(
    ("ending", "code", "report"),
    [
        ("os.kill(os.getpid(), 9)", -9, "rank 1 was killed by SIGKILL"),
        ("os._exit(3)", 3, "rank 1 exited with code 3"),
    ],
)
def test_a_rank_that_dies_is_named_and_replaced(processes, ending, code, report):
    processes.exec("import os\nkept = rank\npair = dist.new_group()")
    with pytest.raises(RankExitError, match=report) as caught:
        processes.exec(f"if rank == 1: {ending}\ndist.barrier()")
    assert (caught.value.rank, caught.value.exit_code, list(processes.failures)) == (1, code, [1])
    assert processes["kept"].ranks == (0,)
    assert processes.exec(SUM) == [2, 2]
    with pytest.raises(pgworld.Error, match="has lost a member"):
        processes.exec("dist.barrier(pair)", ranks=0)


def test_a_death_between_runs_is_reported_once(processes):
    pid = processes.run(os.getpid)[0]
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_running(pid))
    with pytest.raises(RankExitError, match="rank 0 was killed by SIGTERM"):
        processes.exec(SUM)
    assert processes.exec(SUM) == [2, 2]


def test_a_rank_that_will_not_unwind_does_not_hold_up_the_error(processes, monkeypatch):
    monkeypatch.setattr(supervised, "_LAST_PATIENCE", 0.1)
    with pytest.raises(ZeroDivisionError):
        processes.exec("dist.barrier()\n1 / rank\nsum(range(1 << 60))")
    with pytest.warns(UserWarning, match="rank 1 did not stop"):
        assert processes.exec(SUM) == [2, 2]


def test_a_run_that_ends_while_ranks_make_groups_strands_none(processes):
    processes.exec("import os, signal\nkept = rank")
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            processes.exec("""
                if rank == 0:
                    os.kill(os.getpid(), signal.SIGURG)
                while True:
                    dist.destroy_process_group(dist.new_group())
            """)
    assert processes["kept"] == [0, 1]


def test_a_world_of_threads_inside_a_rank_is_refused(processes):
    with pytest.raises(pgworld.UsageError, match="inside a rank"):
        processes.exec("import pgworld\npgworld.World(2)")


def test_a_dropped_send_still_arrives(processes):
    source = """
        import gc
        data = torch.full((2,), 1.0 + rank)
        if rank == 0:
            dist.isend(data, 1)
            gc.collect()
        dist.barrier()
        if rank == 1:
            dist.recv(data, 0)
        data.tolist()
    """
    assert processes.exec(source) == [[1, 1], [1, 1]]


def test_output_streams_while_the_rank_runs_and_includes_what_c_writes(processes, tmp_path):
    flag, seen = tmp_path / "seen", []

    def wait_to_be_seen():
        os.write(2, b"from below\n")
        eventually(flag.exists)

    processes.output = lambda *written: (seen.append(written), flag.touch())
    processes.run_on(1, wait_to_be_seen)
    assert seen == [(1, "stderr", "from below\n")]


def test_without_a_sink_whole_lines_go_to_the_callers_streams(processes, capsys):
    processes.exec("print(rank, end='', flush=True)\ndist.barrier()\nprint('!')")
    assert sorted(capsys.readouterr().out.splitlines()) == ["0!", "1!"]


def test_ranks_follow_the_callers_environment_and_directory(processes, monkeypatch, tmp_path):
    processes.exec("import os\nos.environ['OWN'] = str(rank)")
    monkeypatch.setenv("LATER", "yes")
    monkeypatch.chdir(tmp_path)
    assert processes.exec("os.environ['OWN'], os.environ['LATER'], os.getcwd()")[1] == (
        "1",
        "yes",
        str(tmp_path),
    )


LOCK = threading.Lock()


def test_what_cannot_be_pickled_is_named(processes):
    settings = {"guard": [threading.Lock()]}

    def closes_over():
        return settings

    processes.exec("import threading\nheld = {'lock': threading.Lock()}")
    for action, name in [
        (lambda: processes.run(closes_over), r"variable settings\['guard'\]\[0\]"),
        (lambda: processes.run(lambda mutex: 0, LOCK), "argument mutex"),
        (lambda: processes.run(lambda: LOCK.locked()), "variable LOCK"),
        (lambda: processes.run(threading.Lock), "the result"),
        (lambda: processes["held"], r"variable held\['lock'\]"),
        (lambda: processes.__setitem__("mutex", LOCK), "value for mutex"),
    ]:
        with pytest.raises(pgworld.UsageError, match=f"{name} is a _thread.lock, which cannot be pickled"):
            action()
    assert "ProcessGroup" in repr(processes.exec("dist.group.WORLD"))


def test_an_exception_arrives_even_if_part_of_it_cannot_be_pickled(processes):
    with pytest.raises(ValueError, match=r"held by.*lock"):
        processes.exec("import threading\nraise ValueError('held by', threading.Lock())")


def test_local_worlds_listen_on_loopback_and_on_ports_of_their_own(processes):
    import psutil

    with pgworld.World(2, host="processes") as other:
        ports = [set(world.run(lambda: os.environ["MASTER_PORT"])) for world in (processes, other)]
        assert other.exec(SUM) == processes.exec(SUM) == [2, 2]
        sockets = [s for pid in processes.run(os.getpid) for s in psutil.Process(pid).net_connections()]
        sockets += [s for s in psutil.Process().net_connections() if {str(s.laddr.port)} in ports]
    assert len(ports[0] | ports[1]) == 2
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}


def test_closing_ends_workers_and_what_they_started_after_their_exit_functions(tmp_path):
    def start():
        import atexit
        import subprocess

        atexit.register((tmp_path / str(dist.get_rank())).touch)
        return os.getpid(), subprocess.Popen(["sleep", "600"]).pid

    pids = [pid for pair in pgworld.run(start, world_size=2, host="processes") for pid in pair]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
    eventually(lambda: not any(map(is_running, pids)))


def test_closing_finishes_threads_and_files_but_not_a_thread_that_waits_for_nothing(processes, tmp_path):
    processes["folder"] = tmp_path
    processes.exec("""
        import threading
        file = open(folder / str(rank), "w")
        threading.Timer(0.2, file.write, ["late"]).start()
        threading.Thread(target=threading.Event().wait).start()
    """)
    processes.close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["late", "late"]


def test_an_interpreter_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "not a number")
    with pytest.raises(pgworld.Error, match="could not start the ranks' processes"):
        pgworld.World(2, host="processes")


def test_calls_whose_tensors_gloos_threads_free_do_not_deadlock_with_the_gil(processes):
    source = """
        for _ in range(300):
            handles = [dist.all_reduce(torch.ones(3), async_op=True) for _ in range(2)]
            handles.pop().wait()
            del handles
        dist.monitored_barrier()
    """
    processes.exec(source)
    assert len(processes.trace) == 2 * 601


@pytest.mark.parametrize("polls", [False, True])
def test_a_wait_for_a_busy_rank_is_explained_and_is_no_deadlock(processes, tmp_path, polls):
    flag, seen = tmp_path / "explained", []

    def shorten_patience():
        sys.modules["pgworld.hosts.worker.watch"].NOTICE_SECONDS = 0.2

    def wait_for_rank_0():
        while dist.get_rank() == 0 and not flag.exists():
            time.sleep(0.01)
        handle = dist.barrier(async_op=True)
        while polls and not handle.is_completed():
            time.sleep(0.01)
        handle.wait()

    processes.run(shorten_patience)
    processes.output = lambda rank, stream, text: (seen.append(text), flag.touch())
    processes.run(wait_for_rank_0)
    assert "rank 1  barrier(), collective 1 of the default group, waiting for rank 0" in "".join(seen)


SCRIPT = """
import dataclasses, os, signal, time, torch, torch.distributed as dist, pgworld

print("top level")
torch.set_num_threads(2)
weights = torch.ones(512, 512, requires_grad=True)
(weights @ weights).sum().backward()

@dataclasses.dataclass
class Note:
    rank: int

def work():
    torch.set_num_threads(2)
    (weights @ weights).sum().backward()
    notes = [None, None]
    dist.all_gather_object(notes, Note(dist.get_rank()))
    return notes

world = pgworld.World(2, host="processes")
print(world.run(work) == [[Note(0), Note(1)]] * 2)
print(*world.run(os.getpid), *world.run(os.getppid), flush=True)
caller = os.getpid()
world.run(lambda: (dist.barrier(), os.kill(caller, signal.SIGKILL), time.sleep(600)))
"""


def test_a_script_needs_no_guard_and_no_worker_outlives_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    code, output = run_to_end([sys.executable, tmp_path / "script.py"])
    *lines, pids = output.splitlines()
    assert (code, lines) == (-signal.SIGKILL, ["top level", "True"]), output
    eventually(lambda: not any(is_running(int(pid)) for pid in pids.split()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "memory"}, "only with host='threads'"),
        ({"faults": [pgworld.Fail(0)]}, "only with host='threads'"),
        ({"world_size": 1000}, "up to 256 ranks"),
        ({"host": "slurm"}, "or an ipyparallel Client"),
        ({"host": "torchrun"}, "needs a script that torchrun started"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(pgworld.Error, match=message):
        pgworld.World(**{"world_size": 2, "host": " Processes", **options})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl_after_the_caller_has_used_cuda():
    def total():
        tensor = torch.ones(1, device="cuda")
        dist.all_reduce(tensor)
        return dist.get_backend(), tensor.item()

    torch.ones(1, device="cuda")
    count = torch.cuda.device_count()
    assert pgworld.run(total, world_size=count, host="processes", device="cuda") == [("nccl", count)] * count
