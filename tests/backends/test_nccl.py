"""NCCL's communicator without a GPU: its threads and its calls, with Gloo in the library's place."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from pgworld_backends import nccl

import pgworld
from pgworld import conformance


class OnTheCpu(nccl.NcclBackend):
    def connect(self, ranks):
        return nccl.NcclCommunicator([torch.device("cpu")] * len(ranks), [self._threads[r] for r in ranks])


def test_each_member_is_served_by_one_thread_and_all_call_at_once(monkeypatch):
    threads = set()

    def make_group(store, rank, size, device):
        threads.add(threading.current_thread())
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroupGloo(store, rank, size, options)  # It blocks until every member has come.

    monkeypatch.setattr(nccl, "_check_machine", bool)
    monkeypatch.setattr(nccl, "_make_group", make_group)
    monkeypatch.setattr(torch.cuda, "set_device", bool)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: SimpleNamespace(synchronize=bool))
    with pgworld.World(3, backend=OnTheCpu) as world:
        for name in ("all_reduce", "all_gather", "all_to_all", "send_recv"):
            assert conformance.check_collective(world, name)
    assert len(threads) == 3 and not any(thread.is_alive() for thread in threads)


@pytest.mark.torch_facing
@pytest.mark.parametrize("newer", [False, True])
def test_only_the_newer_form_is_given_its_device(monkeypatch, newer):
    class Group:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options, **named):
            self.named = named

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Group, raising=False)
    monkeypatch.setattr(
        torch._C._distributed_c10d, "ProcessGroupNCCL2", Group if newer else None, raising=False
    )
    device = torch.device("cuda", 1)
    assert nccl._make_group(None, 1, 2, device).named == ({"device_id": device} if newer else {})
