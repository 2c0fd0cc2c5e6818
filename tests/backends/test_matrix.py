"""Every collective on every backend, through the suite that plug-in authors get."""

import pytest
import torch
import torch.distributed as dist
from support.backends import TwoMethods, backend_of, needs_a_gpu, needs_ucc

import pgworld
from pgworld import conformance


class TestMemory(conformance.BackendSuite):
    backend = "memory"


class TestFake(conformance.BackendSuite):
    backend, world_sizes = "fake", (3,)


class TestGloo(conformance.BackendSuite):
    backend = "gloo"


@needs_ucc
class TestUcc(conformance.BackendSuite):
    backend = "ucc"


class TestPlugIn(conformance.BackendSuite):
    backend, world_sizes = backend_of(TwoMethods), (3,)


@pytest.mark.gpu
@needs_a_gpu
class TestMemoryOnCuda(conformance.BackendSuite):
    backend, options = "memory", {"device": "cuda"}


@pytest.mark.gpu
@needs_a_gpu
class TestGlooOnCuda(conformance.BackendSuite):
    backend, world_sizes, options = "gloo", (2,), {"device": "cuda"}


@pytest.mark.gpu
@needs_a_gpu
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_nccl(device):
    with pgworld.World(min(torch.cuda.device_count(), 4), backend="nccl", device=device) as world:
        assert all(conformance.check_collective(world, name) for name in conformance.COLLECTIVES)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl_recovers_and_closes():
    with pgworld.World(2, backend="nccl", device="cuda") as world:
        conformance.check_recovery(world)
        assert world.run(dist.get_backend) == ["nccl"] * 2
    conformance.check_closing("nccl", device="cuda")


@needs_ucc
def test_ucc_between_processes():
    lacking = {"all_reduce_sparse": "sparse tensors", "recv_from_any": "a receive from any source"}
    with pgworld.World(3, backend="ucc", host="processes", timeout=120) as world:
        for name in conformance.COLLECTIVES:
            if name in lacking:
                with pytest.raises(AssertionError, match=f"has {lacking[name]} only with host='threads'"):
                    conformance.check_collective(world, name)
            else:
                assert conformance.check_collective(world, name)
        conformance.check_recovery(world)


@pytest.mark.torch_facing
@pytest.mark.parametrize("name", ["all_gather", "reduce_scatter_tensor", "all_to_all_single", "send_recv"])
def test_gloo_on_this_release(name):
    with pgworld.World(2, backend="gloo") as world:
        assert conformance.check_collective(world, name) > 20


class LeavesOneOut(TwoMethods):
    def all_reduce(self, tensors, op):
        super().all_reduce(tensors[:-1] or tensors, op)


class WritesOnEveryRank(TwoMethods):
    def reduce(self, tensors, op, root):
        self.all_reduce(tensors, op)


class DropsTheLastByte(TwoMethods):
    def transfer(self, output, destination, input, source):
        output[:-1].copy_(input[:-1])


@pytest.mark.parametrize(
    ("communicator", "message"),
    [
        (LeavesOneOut, r"all_reduce \(plain\) on rank \d of 3: expected"),
        (WritesOnEveryRank, r"reduce \(plain\) on rank \d of 3: an input changed"),
        (DropsTheLastByte, r"on rank \d of 3: (expected|.*size)"),
    ],
)
def test_the_suite_finds_a_faulty_backend(communicator, message):
    with pytest.raises(AssertionError, match=message):
        conformance.check_backend(backend_of(communicator), world_sizes=[3])


def test_the_suite_finds_a_leak(tmp_path):
    files = []

    class Leaks(TwoMethods):
        def __init__(self):
            files.append((tmp_path / "leak").open("w"))

    with pytest.raises(AssertionError, match="descriptors"):
        conformance.check_closing(backend_of(Leaks))
    for file in files:
        file.close()


def test_a_reduction_with_no_detour_is_refused_by_name():
    def multiply():
        dist.reduce(torch.ones(2, dtype=torch.complex64), 0, dist.ReduceOp.PRODUCT)

    with pytest.raises(pgworld.UnsupportedError, match=r"torch.complex64 with ReduceOp.PRODUCT"):
        pgworld.run(multiply, world_size=2, backend="gloo")


def test_bitwise_detour_keeps_every_bit():
    numbers = [-(2**63), 2**62 + 12345, -1]

    def combine():
        tensor = torch.tensor([numbers[dist.get_rank()]])
        dist.all_reduce(tensor, dist.ReduceOp.BXOR)
        return tensor.item()

    expected = numbers[0] ^ numbers[1] ^ numbers[2]
    assert pgworld.run(combine, world_size=3, backend=backend_of(TwoMethods)) == [expected] * 3
