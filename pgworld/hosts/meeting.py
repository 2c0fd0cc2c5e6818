"""Where the ranks of a world meet."""

import contextlib
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def interface_variables(interface: str) -> dict[str, str]:
    """Keeps backends on this interface, unless the user has chosen one."""
    return {name: os.environ.get(name, interface) for name in INTERFACE_VARIABLES}


def open_store(address: str) -> Any:
    """A store that listens on this address alone, at a port that the system picks. torch's own would not."""
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def variables(address: str, port: int) -> dict[str, str]:
    """As under torchrun, a program's own rendezvous makes it a client of the world's store."""
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


@contextlib.contextmanager
def folder() -> Iterator[str]:
    """For ranks on one machine to share. It is in memory, where the system has such a place."""
    path = tempfile.mkdtemp(prefix="pgworld-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    change_environment(variables)
    try:
        yield
    finally:
        change_environment(before)


def change_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
