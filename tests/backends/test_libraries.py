"""Gloo and UCC really do the work, stay on this machine, and leave nothing behind."""

import collections
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
from pgworld_backends import gloo
from pgworld_backends.ucc import teams
from support.backends import LIBRARIES, needs_ucc
from support.gloo import assert_same
from support.programs import training

import pgworld
from pgworld.conformance import COLLECTIVES, check_collective

GLOO_CALLS = {
    "all_reduce": "allreduce",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "all_gather": "allgather",
    "all_gather_into_tensor": "_allgather_base",
    "reduce_scatter_tensor": "_reduce_scatter_base",
    "gather": "gather",
    "scatter": "scatter",
    "all_to_all_single": "alltoall_base",
    "barrier": "barrier",
    "send_recv": "recv",
}
UCC_KINDS = (
    "ALLREDUCE REDUCE BCAST ALLGATHER ALLGATHER REDUCE_SCATTER GATHERV SCATTERV "
    "ALLTOALL/ALLTOALLV BARRIER BCAST"
)


def total():
    tensor = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(tensor)
    return tensor.item()


def in_a_new_process(program, *arguments, **variables):
    command = [sys.executable, "-c", textwrap.dedent(program), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done


def test_gloo_does_the_work(monkeypatch):
    calls, run = collections.Counter(), gloo.GlooCommunicator.run

    class Counting:
        def __init__(self, group):
            assert type(group) is dist.ProcessGroupGloo
            self.group = group

        def __getattr__(self, name):
            calls[name] += 1
            return getattr(self.group, name)

    def counted(self, start, ranks=None):
        run(self, lambda group, rank: start(Counting(group), rank), ranks)

    monkeypatch.setattr(gloo.GlooCommunicator, "run", counted)
    with pgworld.World(3, backend="gloo") as world:
        for name, method in GLOO_CALLS.items():
            calls.clear()
            forms = check_collective(world, name)
            assert calls[method] >= 2 * forms, name


@needs_ucc
def test_ucc_does_the_work(monkeypatch):
    kinds, post = collections.Counter(), teams.Team.post

    def counted(team, kind, *args, **kwargs):
        kinds[kind.name] += 1
        return post(team, kind, *args, **kwargs)

    monkeypatch.setattr(teams.Team, "post", counted)
    with pgworld.World(3, backend="ucc") as world:
        for name, kind in zip(GLOO_CALLS, UCC_KINDS.split(), strict=True):
            kinds.clear()
            forms = check_collective(world, name)
            assert sum(kinds[each] for each in kind.split("/")) >= 2 * forms, name


@pytest.mark.parametrize("backend", LIBRARIES)
def test_nothing_moves_if_the_library_does_nothing(backend, monkeypatch):
    from pgworld_backends.ucc.communicator import UccCommunicator

    with pgworld.World(3, backend=backend) as world, monkeypatch.context() as patches:
        assert world.run(total) == [6.0] * 3
        patches.setattr(gloo.GlooCommunicator, "run", lambda *_: None)
        patches.setattr(UccCommunicator, "_run", lambda *_: None)
        patches.setattr(UccCommunicator, "transfer", lambda *_: None)
        for name in set(COLLECTIVES) - {"barrier", "all_reduce_sparse"}:
            with pytest.raises(AssertionError, match="expected"):
                check_collective(world, name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", LIBRARIES)
@pytest.mark.parametrize(
    "program",
    [
        training.ddp_with_dropout_and_buckets,
        training.fsdp2_with_checkpointing,
        training.tensor_parallel_under_fsdp2,
        training.pipeline_schedules,
    ],
)
def test_training_has_the_results_and_trace_of_memory(backend, program):
    def outcome(name):
        with pgworld.World(4, backend=name) as world:
            results = world.run(program)
            return results, [(call.rank, call.op, call.group, call.sequence_number) for call in world.trace]

    (results, trace), (expected, expected_trace) = outcome(backend), outcome("memory")
    assert_same(results, expected)
    assert trace == expected_trace and {call[0] for call in trace} == {0, 1, 2, 3}


@pytest.mark.parametrize("backend", [*LIBRARIES, "memory", "fake"])
def test_messages_are_counted_apart(backend):
    def numbers():
        rank, tensor = dist.get_rank(), torch.ones(2)
        dist.barrier()
        if rank < 2:
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        dist.reduce_scatter(tensor, [torch.ones(2)] * 3)
        return dist.group.WORLD._get_sequence_number_for_group()

    assert pgworld.run(numbers, world_size=3, backend=backend) == [2] * 3


@pytest.mark.parametrize("backend", LIBRARIES)
def test_a_message_to_oneself(backend):
    def echo():
        rank, output = dist.get_rank(), torch.zeros(2)
        both = [dist.P2POp(dist.isend, torch.ones(2) + rank, rank), dist.P2POp(dist.irecv, output, rank)]
        for work in dist.batch_isend_irecv(both):
            work.wait()
        return output.tolist()

    assert pgworld.run(echo, world_size=2, backend=backend) == [[1, 1], [2, 2]]


@pytest.mark.parametrize("backend", LIBRARIES)
def test_the_librarys_writes_are_hidden_from_autograd(backend):
    def gather_into_a_parameter():
        whole = torch.zeros(4, requires_grad=True)
        dist.all_gather(
            list(whole.detach().split(2)), torch.ones(2, requires_grad=True), async_op=True
        ).wait()
        return whole.tolist(), whole._version, whole.grad_fn

    assert pgworld.run(gather_into_a_parameter, world_size=2, backend=backend) == [([1] * 4, 0, None)] * 2


@pytest.mark.torch_facing
@pytest.mark.parametrize("backend", ["gloo", "memory"])
def test_no_ranks_profile_shows_the_others_work(backend):
    def profile():
        tensor = torch.ones(3)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            dist.all_reduce(tensor)
        return [event.name for event in profiler.events()]

    assert pgworld.run(profile, world_size=3, backend=backend) == [["c10d::allreduce_"]] * 3


@pytest.mark.parametrize("backend", LIBRARIES)
def test_usable_after_an_interrupt(backend):
    def interrupted():
        total()
        if dist.get_rank() == 2:
            signal.raise_signal(signal.SIGINT)
        while True:
            total()

    with pgworld.World(3, backend=backend, timeout=60) as world:
        with pytest.raises(KeyboardInterrupt):
            world.run(interrupted)
        assert world.run(total) == [6.0] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("backend", LIBRARIES)
def test_stays_on_this_machine_and_leaves_nothing(backend):
    program = """
        import contextlib, ctypes, gc, os, signal, sys, time
        import psutil, torch, torch.distributed as dist, pgworld

        def use():
            dist.all_reduce(torch.ones(4), group=dist.new_group([0, 1, 2]))
            dist.all_reduce(torch.ones(20_000))

        def held():
            gc.collect()
            shared = [line for line in open("/proc/self/maps") if "/dev/shm" in line or "SYSV" in line]
            signals = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
            getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
            counts = process.num_threads(), process.num_fds()
            return *counts, shared, signals, getenv(b"UCX_TLS"), dict(os.environ)

        process = psutil.Process()
        pgworld.run(use, world_size=3)
        before = held()
        with pgworld.World(3, backend=sys.argv[1]) as world:
            world.run(use)
            print(sorted({connection.laddr.ip for connection in process.net_connections()}), bool(held()[2]))
            with contextlib.suppress(pgworld.MismatchError):
                world.run(lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())))
            world.run(lambda: dist.irecv(torch.ones(1), (dist.get_rank() + 1) % 3))
        for _ in range(100):  # A thread that has been joined takes a moment to leave /proc.
            if held() == before:
                break
            time.sleep(0.05)
        assert held() == before, (held()[:5], before[:5])
    """
    done = in_a_new_process(program, backend, UCX_TLS="tcp")
    assert done.stdout == {"gloo": "['127.0.0.1'] False\n", "ucc": "[] True\n"}[backend]


def test_too_few_descriptors_is_an_error_before_anything_starts():
    program = """
        import resource, threading
        import pytest, torch.distributed as dist, pgworld

        def make_groups():
            for _ in range(20):
                dist.barrier(dist.new_group())

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with pytest.raises(pgworld.BackendUnavailableError, match="needs 1,120 more file descriptors"):
            pgworld.World(32, backend="gloo")
        assert threading.active_count() == 1
        with pgworld.World(6, backend="gloo") as world:
            world.run(dist.barrier)
            with pytest.raises(pgworld.BackendUnavailableError, match="ulimit -n"):
                world.run(make_groups)
            print(world.run(dist.barrier))
    """
    assert "ranks 0-5: None" in in_a_new_process(program).stdout


@pytest.mark.torch_facing
def test_a_real_gloo_group_waits_without_the_gil_while_a_world_is_open():
    """Two threads meet in `monitored_barrier`. With the GIL held, the second could never arrive."""
    program = """
        import datetime, threading
        import torch, torch.distributed as dist, pgworld

        def meet(rank):
            group = dist.ProcessGroup(store, rank, 2)
            backend = dist.ProcessGroupGloo(store, rank, 2)
            group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
            group.monitored_barrier(datetime.timedelta(seconds=20))
            group.allreduce([tensors[rank]]).wait()

        store, tensors = dist.HashStore(), [torch.ones(1), torch.ones(1)]
        with pgworld.World(2):
            threads = [threading.Thread(target=meet, args=(rank,)) for rank in range(2)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        print(torch.cat(tensors).tolist())
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    assert in_a_new_process(program, GLOO_SOCKET_IFNAME=loopback).stdout.endswith("[2.0, 2.0]\n")


def test_without_ucc_the_error_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("UCC_HOME", str(tmp_path))
    with pytest.raises(pgworld.BackendUnavailableError, match=r"UCC_HOME is .* -c conda-forge ucc"):
        pgworld.World(2, backend="ucc")


def test_nccl_with_too_few_gpus_points_to_memory():
    found = torch.cuda.device_count()
    with pytest.raises(
        pgworld.BackendUnavailableError, match=rf"a GPU for each rank.* sees {found}.*'memory'"
    ):
        pgworld.World(found + 1, backend="nccl", device="cuda")
