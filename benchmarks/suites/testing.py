"""A test under the world marker, against the same test under torch's two test cases. All run under pytest."""

import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row

RANKS = 4
BODY = f"""
total = torch.ones(4) * dist.get_rank()
dist.all_reduce(total)
assert total[0] == {sum(range(RANKS))}
"""
IMPORTS = "import pytest, torch, torch.distributed as dist\n"
TORCHS_CASE = f"""
from torch.testing._internal import common_distributed

class Case(common_distributed.%s):
    world_size = {RANKS}

    def setUp(self):
        super().setUp()
        self._spawn_%s()
"""
THREADED = TORCHS_CASE % ("MultiThreadedTestCase", "threads")
PROCESSES = TORCHS_CASE % ("MultiProcessTestCase", "processes")
ON_GLOO = f"""
store = dist.FileStore(self.file_name, {RANKS})
dist.init_process_group("gloo", rank=self.rank, world_size={RANKS}, store=store)
{BODY}
dist.destroy_process_group()
"""
# From the end of the first test, which pays for imports, to the end of the last: setup and reports included.
STOPWATCH = """
import pathlib, time

ends = []

def pytest_runtest_logfinish():
    ends.append(time.perf_counter())

def pytest_sessionfinish():
    pathlib.Path("seconds").write_text(str((ends[-1] - ends[0]) / (len(ends) - 1)))
"""


def functions(count: int, marker: str, body: str = BODY) -> str:
    return "".join(f"\n{marker}\ndef test_{n}():{textwrap.indent(body, ' ' * 4)}" for n in range(count + 1))


def methods(count: int, head: str, body: str = BODY) -> str:
    tests = (f"\n    def test_{n}(self):{textwrap.indent(body, ' ' * 8)}" for n in range(count + 1))
    return head + "".join(tests)


def seconds_a_test(source: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text(STOPWATCH)
        Path(folder, "test_timed.py").write_text(IMPORTS + source)
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        run = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, env=os.environ | {"PYTEST_ADDOPTS": ""}
        )
        if run.returncode or "skipped" in run.stdout:
            raise RuntimeError(f"the timed tests did not all pass:\n{run.stdout[-3000:]}")
        return float(Path(folder, "seconds").read_text())


def rows() -> Iterator[Row]:
    marker = f"@pytest.mark.world({RANKS})"
    sources = {
        "function": functions(200, marker),
        "method": methods(200, f"import unittest\n{marker}\nclass Case(unittest.TestCase):"),
        "threaded": methods(200, THREADED),
    }
    rounds = [{name: seconds_a_test(source) for name, source in sources.items()} for _ in range(3)]
    seconds = {name: statistics.median(round[name] for round in rounds) for name in sources}
    empty = {"Empty test": seconds_a_test(functions(200, "", "\npass\n"))}
    peer = {"MultiThreadedTestCase": seconds["threaded"]}
    yield Row("One of 200 test functions", RANKS, seconds["function"], peer, 2, empty)
    yield Row("One of 200 TestCase methods", RANKS, seconds["method"], peer, 2, empty)

    gloo = seconds_a_test(functions(200, f"@pytest.mark.world({RANKS}, backend='gloo')"))
    peer = {"MultiProcessTestCase": seconds_a_test(methods(2, PROCESSES, ON_GLOO))}
    yield Row("One test on Gloo", RANKS, gloo, peer, 50, empty)
