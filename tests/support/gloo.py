"""The reference for results: the same function on real Gloo processes, with no part of pgworld involved."""

import functools
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"])
    return context


def _serve(function, args, rank, size, folder):
    import torch
    import torch.distributed as dist

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    try:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        Path(folder, "error").write_text(traceback.format_exc())
    os._exit(0)


def on_gloo_processes(function, *args, size=4):
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            _context().Process(target=_serve, args=(function, args, r, size, folder)) for r in range(size)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(240)
            worker.kill()
        results = [Path(folder, str(rank)) for rank in range(size)]
        assert all(map(Path.exists, results)), Path(folder, "error").read_text()
        return [pickle.loads(result.read_bytes()) for result in results]


def assert_same(actual, expected, where="result"):
    """Exact but for floats, since Gloo adds in another order."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert abs(actual - expected) <= 2e-5 + 1e-4 * abs(expected), f"{where}: {actual} != {expected}"
    else:
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"


def programs_in(module):
    return [
        f
        for name, f in vars(module).items()
        if getattr(f, "__module__", "") == module.__name__ and name[0] != "_"
    ]
