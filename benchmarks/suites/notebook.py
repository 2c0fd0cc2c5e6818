"""The magics beside ipyparallel's, each through a real kernel that has already imported torch."""

import contextlib
import operator
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator

from jupyter_client.manager import start_new_kernel

from benchmarks.harness import Row, median_seconds

RANKS = 4
STARTS = 3
CELLS = {
    "empty cell": "pass",
    "cell that prints and returns": "print('hello')\ntorch.ones(2)",
}
START_ENGINES = f"""
cluster = ipyparallel.Cluster(n={RANKS}, log_level=40)
client = cluster.start_and_connect_sync(activate=True)
client[:].execute("import torch, torch.distributed as dist", block=True);
"""


@contextlib.contextmanager
def _kernel(setup: str) -> Iterator[Callable[[str], None]]:
    with tempfile.TemporaryDirectory() as folder:
        manager, client = start_new_kernel(env=os.environ | {"IPYTHONDIR": folder}, cwd=folder)

        def run(cell: str) -> None:
            reply = client.execute_interactive(cell, output_hook=lambda message: None, timeout=120)["content"]
            if reply["status"] != "ok":
                raise RuntimeError(f"{cell!r} failed: {reply['ename']}: {reply['evalue']}")

        try:
            run(f"import torch\n{setup}")
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


def _once(run: Callable[[str], None], cell: str) -> float:
    return median_seconds(lambda: run(cell), repeats=1, warm_up=0)


def _cells(run: Callable[[str], None], magic: str) -> dict[str, float]:
    return {
        name: median_seconds(lambda cell=cell: run(f"{magic}\n{cell}"), repeats=50, warm_up=5)
        for name, cell in CELLS.items()
    }


def rows() -> Iterator[Row]:
    """Every first start is in a new kernel. It is timed without, then with, loading the package."""
    loads, firsts, imports, engines = [], [], [], []
    for last in [False] * (STARTS - 1) + [True]:
        with _kernel("") as run:
            loads.append(_once(run, "%load_ext pgworld"))
            firsts.append(_once(run, f"%world {RANKS}"))
            if last:
                again = median_seconds(lambda: run(f"%world {RANKS}"), repeats=9)
                ours, plain = _cells(run, "%%ranks"), _cells(run, "")
        with _kernel("") as run:
            imports.append(_once(run, "import ipyparallel"))
            engines.append(_once(run, START_ENGINES))
            try:
                theirs = _cells(run, "%%px") if last else {}
            finally:
                run("cluster.stop_cluster_sync()")

    peer = {"ipyparallel": statistics.median(engines)}
    yield Row("first start", RANKS, statistics.median(firsts), peer, 100)
    both = {"ipyparallel": statistics.median(map(operator.add, imports, engines))}
    yield Row("load and first start", RANKS, statistics.median(map(operator.add, loads, firsts)), both)
    yield Row("start again", RANKS, again, peer, 100)
    for name in CELLS:
        yield Row(name, RANKS, ours[name], {"ipyparallel": theirs[name]}, 2, {"plain cell": plain[name]})
