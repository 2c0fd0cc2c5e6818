"""Making, using and destroying groups."""

import datetime
import socket

import psutil
import pytest
import torch
import torch.distributed as dist

import pgworld
from pgworld.isolation.rank import current_state
from pgworld.source import Origin, origin_of

pytestmark = pytest.mark.torch_facing


def summed(group=None):
    total = torch.tensor([10 ** dist.get_rank()])
    dist.all_reduce(total, group=group)
    return total.item()


@pytest.mark.world(2)
@pytest.mark.parametrize("name", ["gloo", "NCCL", "mpi", "cpu:gloo,cuda:nccl", None])
def test_any_backend_name_gets_the_worlds_backend(name):
    sockets = len(psutil.Process().net_connections())
    dist.init_process_group(name, init_method="tcp://127.0.0.1:9", timeout=datetime.timedelta(seconds=1))
    assert dist.get_backend() == (name or "memory").lower()
    side = dist.new_group(backend="nccl")
    assert dist.get_backend(side) == "nccl"
    dist.monitored_barrier(side)
    assert (summed(), summed(side)) == (11, 11)
    assert len(psutil.Process().net_connections()) == sockets
    with pytest.raises(ValueError, match="twice"):
        dist.init_process_group()


@pytest.mark.world(4)
def test_split_group(rank):
    half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
    assert summed(half) == (1010 if rank % 2 else 101)
    alone = dist.split_group(half, [[1]])
    assert summed(alone) == 10**rank if rank >= 2 else alone in (None, dist.GroupMember.NON_GROUP_MEMBER)


@pytest.mark.world(3)
def test_destroying_and_initialising_again(rank):
    for _ in range(2):
        pair = dist.new_group([0, 2])
        assert rank == 1 or summed(pair) == 101
        stale = dist.group.WORLD
        dist.destroy_process_group()
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        assert dist.group.WORLD._get_sequence_number_for_group() == 0
        assert summed() == 111
    with pytest.raises(pgworld.UsageError, match="destroyed"):
        summed(stale)


def test_the_default_group_is_ready_again_in_the_next_run():
    with pgworld.World(3) as world:
        for ranks in (None, [1]):
            world.run_on(ranks, dist.destroy_process_group)
            assert world.run(lambda: (summed(), summed(dist.new_group()))) == [(111, 111)] * 3


@pytest.mark.parametrize("arguments", [{"world_size": 8}, {"rank": 0}])
def test_a_foreign_rank_or_size_is_refused(arguments):
    with pytest.raises(pgworld.UsageError, match=f"{next(iter(arguments))}="):
        pgworld.run(lambda: dist.init_process_group("gloo", **arguments))


@pytest.mark.world(2)
def test_sequence_numbers_count_collectives_alone(rank):
    summed()
    dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1)
    dist.barrier()
    assert dist.group.WORLD._get_sequence_number_for_group() == 2


@pytest.mark.world(3)
def test_the_store_waits_for_keys(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 2:
        store.set("name", "value")
    assert store.get("name") == b"value"
    store.add("arrived", 1)
    while store.add("arrived", 0) < 3:
        pass
    with pytest.raises(dist.DistStoreError):
        store.wait(["never"], datetime.timedelta(hours=1))


@pytest.mark.world(2)
def test_a_tcp_store_of_the_programs_own(rank):
    port = [None]
    if rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = [probe.getsockname()[1]]
            store = dist.TCPStore(
                "127.0.0.1", port[0], 2, True, wait_for_workers=False, master_listen_fd=probe.detach()
            )
    dist.broadcast_object_list(port)
    if rank == 1:
        store = dist.TCPStore("127.0.0.1", port[0], 2)
    store.set(str(rank), "here")
    assert store.get(str(1 - rank)) == b"here"
    dist.barrier()


def test_another_ranks_group_is_refused():
    groups = []

    def main():
        groups.append(dist.group.WORLD)
        summed(groups[0])

    with pytest.raises(pgworld.UsageError, match="rank 0's, and cannot be used by rank 1"):
        pgworld.run(main, world_size=2)


@pytest.mark.torch_facing
def test_rpc_is_refused_before_it_spoils_the_process():
    with pytest.raises(pgworld.UnsupportedError, match="host='processes'"):
        pgworld.run(lambda: dist.rpc.init_rpc("worker", rank=dist.get_rank(), world_size=2), world_size=2)


@pytest.mark.torch_facing
def test_dynamo_compiles_none_of_pgworlds_frames():
    def step(x):
        torch._dynamo.graph_break()
        torch.set_float32_matmul_precision("high")
        return x + dist.get_world_size(dist.new_group())

    def main():
        result = torch.compile(step, backend="eager")(torch.ones(1)).item()
        return result, {origin_of(code.co_filename) for code in current_state().isolation.compiled}

    for result, origins in pgworld.run(main, world_size=2):
        assert result == 3 and Origin.USER in origins and Origin.PGWORLD not in origins
