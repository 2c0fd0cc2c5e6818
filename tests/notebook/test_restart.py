"""Restarting the kernel while a world is open."""

import pytest
from support.hosts import eventually, is_running

CELL = """%%ranks
import os, threading, time
work = dist.irecv(torch.ones(1), 1 - rank)
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
pid = os.getpid()
"""


@pytest.mark.parametrize("host", ["threads", "processes"])
def test_the_kernel_ends_silently_and_leaves_no_process(host, tmp_path):
    from support.kernel import Kernel

    log = tmp_path / "stderr"
    with log.open("w") as stderr, Kernel(stderr=stderr) as kernel:
        kernel.run(f"%load_ext pgworld\n%world 2 --host {host}")
        kernel.run(CELL)
        pids = kernel.run("print(*world['pid'])").stdout.split()
        assert len(pids) == 2
        at_the_start = log.read_text()
        assert kernel.shut_down() == 0
        assert log.read_text() == at_the_start
    eventually(lambda: not any(is_running(int(pid)) for pid in pids))
