import pytest
import torch
import torch.distributed as dist
from support.faults import fault_of
from support.models import WIDTH, network
from torch.distributed import ReduceOp

import pgworld
from pgworld import MismatchError


def pick(*choices):
    return choices[dist.get_rank()]


def operation():
    if dist.get_rank():
        dist.barrier()  # here
    else:
        dist.all_reduce(torch.ones(4))  # here


def element_count():
    dist.all_reduce(torch.ones(pick(3, 4)), async_op=True).wait()  # here


def gathered_count():
    dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(pick(2, 3)))  # here


def everyones_output_is_short():
    dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))  # here


def scattered_count():
    dist.scatter(torch.ones(2), pick([torch.ones(2), torch.ones(5)], None))  # here


def dtype():
    dist.broadcast(torch.ones(2, dtype=pick(torch.int32, torch.float32)), 0)  # here


def device_type():
    dist.all_reduce(pick(torch.ones(2), torch.ones(2).to_sparse()))  # here


def root():
    dist.broadcast(torch.ones(1), dist.get_rank())  # here


def reduce_op():
    dist.all_reduce(torch.ones(1), pick(ReduceOp.SUM, ReduceOp.MAX))  # here


def split_sizes():
    dist.all_to_all_single(torch.ones(4), torch.ones(4), pick([2, 2], [1, 3]), [2, 2])  # here


def message():
    if dist.get_rank():
        dist.recv(torch.ones(5), 0)  # here
    else:
        dist.send(torch.ones(4), 1)  # here


def members():
    dist.new_group(pick([0, 1], [1]))  # here


SHARED = memoryview(bytearray(8))


def memory():
    dist.all_reduce(torch.frombuffer(SHARED, dtype=torch.float32))  # here


def overlapping_memory():
    dist.all_reduce(torch.frombuffer(SHARED, dtype=torch.int16)[dist.get_rank() :][:3])  # here


@pytest.mark.parametrize(
    ("program", "field"),
    [
        (operation, "operation"),
        *(
            (p, "element count")
            for p in (element_count, gathered_count, everyones_output_is_short, scattered_count)
        ),
        (message, "element count"),
        (dtype, "dtype"),
        (device_type, "device type"),
        (root, "root"),
        (reduce_op, "reduce op"),
        (split_sizes, "split sizes"),
        (members, "members"),
        (memory, "memory"),
        (overlapping_memory, "memory"),
    ],
)
def test_each_disagreement(program, field):
    error = fault_of(program, MismatchError)
    assert (error.field, error.ranks) == (field, (0, 1))


def test_the_report_and_its_attributes():
    def main():
        loss = torch.ones(4)
        dist.barrier()
        if dist.get_rank() < 3:
            dist.all_reduce(loss)  # here
        else:
            dist.barrier()  # here

    error = fault_of(main, MismatchError, 4)
    headline, first, second, *advice = str(error).splitlines()
    assert headline == "ranks disagree on collective 2 of the default group"
    assert first.startswith("  ranks 0-2  all_reduce(float32[4], SUM)  test_mismatches.py:")
    assert second.startswith("  rank 3     barrier()                    test_mismatches.py:")
    assert "depends on the rank" in advice[-1]
    assert (error.op, error.group, error.sequence_number) == ("all_reduce", "default", 2)
    assert [(call.ranks, call.op) for call in error.calls] == [((0, 1, 2), "all_reduce"), ((3,), "barrier")]


def test_a_mismatch_is_found_though_a_member_never_comes():
    def main():
        if dist.get_rank() < 2:
            pick(dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0))(torch.ones(1))  # here

    assert fault_of(main, MismatchError, 3).ranks == (0, 1)


def test_a_rank_cannot_swallow_a_fault():
    def main():
        try:  # noqa: SIM105
            dist.all_reduce(torch.ones(pick(1, 2)))  # here
        except Exception:
            pass

    fault_of(main, MismatchError)


def test_a_report_fits_a_screen_at_256_ranks():
    def main():
        dist.all_reduce(torch.ones(dist.get_rank() + 1))  # here

    error = fault_of(main, MismatchError, 256)
    assert len(error.ranks) == 256 and len(str(error).splitlines()) < 15 and len(str(error)) < 1500


@pytest.mark.torch_facing
def test_hidden_collectives_get_their_remedy():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    def save_on_one_rank():
        weight = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        dist.get_rank() or weight.full_tensor()  # here
        dist.barrier()

    def validate_ddp_on_one_rank():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
        dist.get_rank() or model(torch.ones(2, 2))  # here
        dist.barrier()

    def validate_fsdp_on_one_rank():
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        dist.get_rank() or model(torch.ones(WIDTH))  # here
        dist.barrier()

    assert "full_tensor() is a collective" in str(fault_of(save_on_one_rank, MismatchError))
    assert "model.module" in str(fault_of(validate_ddp_on_one_rank, MismatchError))
    assert "FSDP's forward" in str(fault_of(validate_fsdp_on_one_rank, MismatchError))


def test_other_lines_shapes_and_layouts_are_no_fault():
    def main():
        if dist.get_rank():
            dist.all_gather(pieces := [torch.zeros(2, 2), torch.zeros(4)], torch.ones(4))
            return torch.cat([piece.flatten() for piece in pieces]).tolist()
        dist.all_gather_into_tensor(joined := torch.zeros(8), torch.full((1, 4), 2.0))
        return joined.tolist()

    assert pgworld.run(main, world_size=2) == [[2] * 4 + [1] * 4] * 2
