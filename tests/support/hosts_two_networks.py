"""Run inside a new network namespace: joins it to a second one, and runs one rank in each."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import pgworld

HERE, THERE = "10.213.0.1", "10.213.0.2"


def on_rank():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return [os.readlink("/proc/self/ns/net"), total.item(), int(os.environ["LOCAL_RANK"])]


def disagree():
    dist.all_reduce(torch.ones(2 + dist.get_rank()))


def exercise(world, folder):
    try:
        world.run(disagree)
    except pgworld.MismatchError as error:
        field = error.field
    (folder / f"{os.environ.get('RANK', 'client')}.json").write_text(json.dumps([field, world.run(on_rank)]))


def start(stack, *command, **settings):
    process = stack.enter_context(subprocess.Popen(command, **settings))
    stack.callback(process.terminate)
    return process


def second_network(stack):
    """The prefix that runs a command in it."""
    holder = start(stack, "unshare", "--net", "sh", "-c", "echo; exec cat", stdin=-1, stdout=-1)
    holder.stdout.readline()
    there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    subprocess.run(f"ip link add pg0 type veth peer name pg0 netns {holder.pid}".split(), check=True)
    for prefix, address in (([], HERE), (there, THERE)):
        commands = f"address add {address}/24 dev pg0\nlink set pg0 up\nlink set lo up\n"
        subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)
    return there


def under_torchrun(stack, there, folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={HERE}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "pg0"}
    agents = [
        start(stack, *prefix, *torchrun, f"--node-rank={node}", __file__, "rank", folder, env=environment)
        for node, prefix in enumerate(([], there))
    ]
    assert [agent.wait() for agent in agents] == [0, 0]


def under_ipyparallel(stack, there, folder):
    import ipyparallel

    profile = f"--profile-dir={folder}"
    where = [f"--ip={HERE}", f"--location={HERE}", "--usethreads"]
    start(stack, sys.executable, "-m", "ipyparallel.controller", profile, *where)
    while not (folder / "security" / "ipcontroller-engine.json").exists():
        time.sleep(0.05)
    for prefix in ([], there):
        start(
            stack,
            *prefix,
            sys.executable,
            "-m",
            "ipyparallel.engine",
            profile,
            "--IPEngine.wait_for_url_file=60",
        )
    client = ipyparallel.Client(profile_dir=str(folder), timeout=60)
    client.wait_for_engines(2, timeout=120, interactive=False)
    with pgworld.World(host=client) as world:
        exercise(world, folder)


if __name__ == "__main__":
    role, folder = sys.argv[1], Path(sys.argv[2])
    with contextlib.ExitStack() as stack:
        if role == "rank":
            exercise(stack.enter_context(pgworld.World(host="torchrun")), folder)
        else:
            {"torchrun": under_torchrun, "ipyparallel": under_ipyparallel}[role](
                stack, second_network(stack), folder
            )
