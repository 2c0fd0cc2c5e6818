"""Starts the clusters and jobs that the host tests run on."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

SIZE = 4
# test_clusters.py runs pytest itself under torchrun, so that every process goes through the same tests.
HOSTS = ["torchrun"] if "PGWORLD_TEST_TORCHRUN" in os.environ else ["threads", "processes", "ipyparallel"]
torch_facing = pytest.mark.parametrize(
    "host",
    [pytest.param(host, marks=[pytest.mark.torch_facing] * (host == "processes")) for host in HOSTS],
    indirect=True,
)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@contextlib.contextmanager
def engines(count, folder):
    import ipyparallel

    cluster = ipyparallel.Cluster(
        n=count,
        profile_dir=str(folder),
        controller_ip="127.0.0.1",
        controller_args=["--usethreads"],
        log_level=50,
    )
    with cluster as client:
        yield client


def run_to_end(command, seconds=240, **settings):
    """Its exit code and output. Nothing that it started outlives this."""
    settings |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **settings) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its workers.
    return process.returncode, output


def eventually(condition, seconds=60):
    """For what another process does in its own time."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_running(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
