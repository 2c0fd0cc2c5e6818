"""Runs one function on every rank under pgworld and under each peer. Each returns rank 0's result."""

import contextlib
import functools
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import pgworld

Function = Callable[[], Any]


def on_pgworld(function: Function, ranks: int) -> Any:
    return pgworld.run(function, world_size=ranks)[0]


@contextlib.contextmanager
def _tidily() -> Iterator[None]:
    """torch wraps the exception hook at each `init_process_group`, and never unwraps it."""
    hook, threads = sys.excepthook, torch.get_num_threads()
    try:
        yield
    finally:
        sys.excepthook = hook
        torch.set_num_threads(threads)


@_tidily()
def on_threaded_group(function: Function, ranks: int, threads: int = 1) -> Any:
    """As torch's MultiThreadedTestCase sets it up."""
    from torch.testing._internal.distributed import multi_threaded_pg

    results, store = {}, dist.HashStore()

    def serve(rank: int) -> None:
        torch.get_num_threads()
        torch.set_num_threads(threads)
        dist.init_process_group("threaded", rank=rank, world_size=ranks, store=store)
        try:
            results[rank] = function()
        except BaseException as error:
            multi_threaded_pg.ProcessLocalGroup.exception_handle(error)
            raise
        finally:
            dist.destroy_process_group()

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    workers = [threading.Thread(target=serve, args=(rank,)) for rank in range(ranks)]
    for action in (threading.Thread.start, threading.Thread.join):
        for worker in workers:
            action(worker)
    multi_threaded_pg.ProcessLocalGroup.reset()
    multi_threaded_pg._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)
    return results[0]


@functools.cache
def _forks() -> Any:
    """Forking from a server that has imported torch is the quickest way to start processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.workloads", "torch._dynamo"])
    return context


def _gloo_rank(function: Function, rank: int, ranks: int, folder: str, results: Any) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # As under torchrun.
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    result = function()
    dist.barrier()
    if rank == 0:
        results.put(result)
    os._exit(0)


def on_gloo_processes(function: Function, ranks: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        results = _forks().SimpleQueue()
        arguments = [(function, rank, ranks, folder, results) for rank in range(ranks)]
        workers = [_forks().Process(target=_gloo_rank, args=each) for each in arguments]
        for action in ("start", "join"):
            for worker in workers:
                getattr(worker, action)()
        if results.empty():
            raise RuntimeError("a Gloo process failed")
        return results.get()


@_tidily()
def on_fake_group(function: Function, ranks: int, threads: int = 1) -> Any:
    """One rank with no communication."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.set_num_threads(threads)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        return function()
    finally:
        dist.destroy_process_group()


def seconds_per_step(make: Callable[[], Function], steps: int, repeats: int = 5) -> float:
    """Inside a rank: the median over `repeats` of the time for all ranks to take one step."""
    step, times = make(), []
    for _ in range(1 + repeats):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        dist.barrier()
        times.append((time.perf_counter() - start) / steps)
    return sorted(times[1:])[repeats // 2]
