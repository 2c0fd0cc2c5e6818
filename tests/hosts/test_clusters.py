import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import hosts
from support.hosts import ON_LOOPBACK, SIZE, TORCHRUN, engines, run_to_end

import pgworld
from pgworld.errors import RankExitError

NEW_NETWORK = ["unshare", "--map-root-user", "--net"]


def test_the_suite_of_every_host_passes_under_torchrun():
    suite = Path(__file__).with_name("test_every_host.py")
    command = [
        *TORCHRUN,
        *ON_LOOPBACK,
        f"--nproc-per-node={SIZE}",
        "-m",
        "pytest",
        "-xq",
        "-pno:cacheprovider",
        suite,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    code, output = run_to_end(command, env=environment | {"PGWORLD_TEST_TORCHRUN": "1"})
    assert (code, output.count(" passed")) == (0, SIZE), output


OWN_GROUPS = """
import torch, torch.distributed as dist, pgworld

dist.init_process_group("gloo")
default, own = dist.group.WORLD, dist.new_group()

def total(group):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    return tensor.item()

assert pgworld.run(total, own, host="torchrun") == [2, 2]
try:
    pgworld.run(lambda: dist.get_rank() and total(own), host="torchrun")
except pgworld.DeadlockError:
    assert dist.group.WORLD is default and total(own) == total(None) == total(dist.new_group()) == 2
    print("survived")
dist.destroy_process_group()
"""


def test_a_torchrun_scripts_own_groups_serve_the_world_and_outlast_it(tmp_path):
    (tmp_path / "script.py").write_text(OWN_GROUPS)
    code, output = run_to_end([*TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2", tmp_path / "script.py"])
    assert (code, output.count("survived")) == (0, 2), output


def test_ranks_are_the_engines_which_are_left_as_they_were(client):
    pids = pgworld.run(os.getpid, host=client)
    with pytest.raises(pgworld.UsageError, match="needs as many engines"):
        pgworld.World(SIZE + 1, host=client)
    client[:].execute("import os, torch", block=True)
    source = "os.getpid(), torch.distributed.is_initialized(), 'RANK' in os.environ"
    client[:].execute(f"state = {source}", block=True)
    assert client[:]["state"] == [(pid, False, False) for pid in pids]


def test_an_engine_that_dies_is_named(tmp_path):
    with engines(2, tmp_path) as client, pgworld.World(host=client) as world:
        for source in ("import os\nif rank == 0: os.kill(os.getpid(), 9)\ndist.barrier()", "rank"):
            with pytest.raises(RankExitError, match="rank 0"):
                world.exec(source)


@pytest.mark.parametrize("launcher", ["torchrun", "ipyparallel"])
def test_across_two_networks(launcher, tmp_path):
    probe = [*NEW_NETWORK, "ip", "link", "add", "type", "veth"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.run(probe).returncode:
        pytest.skip("this machine does not allow network namespaces")
    script = Path(hosts.__file__).with_name("hosts_two_networks.py")
    code, output = run_to_end([*NEW_NETWORK, sys.executable, "-P", script, launcher, tmp_path])
    assert code == 0, output
    files = ["0.json", "1.json"] if launcher == "torchrun" else ["client.json"]
    for field, (first, second) in (json.loads((tmp_path / file).read_text()) for file in files):
        assert first[0] != second[0]
        assert (field, first[1:], second[1:]) == ("element count", [3, 0], [3, 0])
