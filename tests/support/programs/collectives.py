"""Every collective, in the forms that Gloo has too."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager


def _data(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(1, 9, shape, generator=generator).to(dtype)


def reductions():
    results = {}
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64, torch.uint8):
        bitwise = () if dtype.is_floating_point else ("BAND", "BOR", "BXOR")
        for name in ("SUM", "MIN", "MAX", *bitwise, *["PRODUCT"] * (dtype != torch.bfloat16)):
            everywhere, at_root = _data(2, 3, dtype=dtype), _data(5, dtype=dtype)
            dist.all_reduce(everywhere, getattr(ReduceOp, name))
            dist.reduce(at_root, 2, getattr(ReduceOp, name))
            results[f"{name} {dtype}"] = [
                everywhere.tolist(),
                at_root.tolist() if dist.get_rank() == 2 else None,
            ]
    mean, complex_sum = _data(3), _data(2) * (1 + 2j)
    dist.all_reduce(mean, ReduceOp.AVG)
    dist.all_reduce(complex_sum)
    return results, mean.tolist(), complex_sum.tolist()


def gathers_and_scatters():
    rank, size = dist.get_rank(), dist.get_world_size()
    shared, listed, joined = _data(3), [torch.zeros(2) for _ in range(size)], torch.zeros(2 * size, 3)
    dist.broadcast(shared, 3)
    dist.all_gather(listed, _data(2))
    dist.all_gather_into_tensor(joined, _data(2, 3))
    collected, dealt = [torch.zeros(2) for _ in range(size)], torch.zeros(2)
    dist.gather(_data(2), collected if rank == 1 else None, 1)
    dist.scatter(dealt, list(_data(size, 2)) if rank == 2 else None, 2)
    from_list, from_tensor = torch.zeros(2), torch.zeros(2)
    dist.reduce_scatter(from_list, list(_data(size, 2)), ReduceOp.MAX)
    dist.reduce_scatter_tensor(from_tensor, _data(size * 2))
    tensors = [shared, *listed, joined, *collected, dealt, from_list, from_tensor]
    return [tensor.tolist() for tensor in tensors]


def all_to_all():
    rank, size = dist.get_rank(), dist.get_world_size()
    even = torch.zeros(size * 2, 2)
    dist.all_to_all_single(even, _data(size * 2, 2))
    sent, received = (
        [(rank + 2 * peer) % 3 for peer in range(size)],
        [(peer + 2 * rank) % 3 for peer in range(size)],
    )
    uneven = torch.zeros(sum(received))
    dist.all_to_all_single(uneven, _data(sum(sent)), received, sent)
    return even.tolist(), uneven.tolist()


def coalesced():
    size = dist.get_world_size()
    summed, joined, split = (
        [_data(2), _data(3)],
        [torch.zeros(size), torch.zeros(2 * size)],
        [torch.zeros(1), torch.zeros(2)],
    )
    with _coalescing_manager():
        for tensor in summed:
            dist.all_reduce(tensor)
    with _coalescing_manager(async_ops=True) as manager:
        for tensor in joined:
            dist.all_gather_into_tensor(tensor, _data(len(tensor) // size))
    manager.wait()
    with _coalescing_manager():
        for tensor in split:
            dist.reduce_scatter_tensor(tensor, _data(len(tensor) * size))
    older, listed = [_data(1), _data(4)], [[torch.zeros(1), torch.zeros(2)] for _ in range(size)]
    dist.all_reduce_coalesced(older, ReduceOp.MIN)
    dist.all_gather_coalesced(listed, [_data(1), _data(2)])
    return [
        tensor.tolist() for tensor in (*summed, *joined, *split, *older, *(t for row in listed for t in row))
    ]


def sparse():
    rank = dist.get_rank()
    tensor = torch.sparse_coo_tensor(
        [[0, rank + 1, 0][: rank + 1 if rank < 3 else 0]], _data(rank + 1 if rank < 3 else 0, 2), (5, 2)
    )
    dist.all_reduce(tensor)
    return tensor.is_sparse, tensor.to_dense().tolist()


def messages():
    rank, size = dist.get_rank(), dist.get_world_size()
    left, right = (rank - 1) % size, (rank + 1) % size
    first, second, batched, anyone = (torch.zeros(2) for _ in range(4))
    works = [dist.isend(_data(2), right, tag=7), dist.isend(_data(2) * 2, right, tag=8)]
    dist.recv(second, left, tag=8)
    dist.recv(first, left, tag=7)
    works += dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, batched, right), dist.P2POp(dist.isend, _data(2), left)]
    )
    for work in works:
        work.wait()
    senders = (
        sorted(dist.recv(anyone, tag=9) for _ in range(size - 1))
        if rank == 0
        else dist.send(anyone, 0, tag=9)
    )
    return first.tolist(), second.tolist(), batched.tolist(), senders


def objects():
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone, told, dealt, collected, passed = (
        [None] * size,
        [("x" * rank, rank)],
        [None],
        [None] * size,
        [rank],
    )
    dist.all_gather_object(everyone, {"rank": "r" * rank})
    dist.broadcast_object_list(told, 2)
    dist.scatter_object_list(dealt, [[i] * i for i in range(size)] if rank == 1 else None, 1)
    dist.gather_object({rank}, collected if rank == 3 else None, 3)
    dist.recv_object_list(passed, rank - 1) if rank % 2 else dist.send_object_list(passed, rank + 1)
    dist.monitored_barrier()
    return everyone, told, dealt, collected, passed


def functional_collectives():
    group, x = dist.group.WORLD, _data(4, 4).requires_grad_()
    results = [
        functional.all_reduce(x.detach(), "max", group),
        functional.all_gather_tensor(x.detach(), 1, group),
        functional.reduce_scatter_tensor(x.detach(), "sum", 1, group),
        functional.all_to_all_single(x.detach(), None, None, group),
        functional.permute_tensor(x.detach().flatten(), [1, 2, 3, 0], group),
        *functional.all_reduce_coalesced([x.detach(), x.detach()[0] * 2], "sum", group),
    ]
    functional.reduce_scatter_tensor_autograd(x, "sum", 0, group).square().sum().backward()
    return [(result + 0).tolist() for result in results], x.grad.tolist()


def subgroups():
    rank = dist.get_rank()
    pair, _ = dist.new_subgroups(2)
    odd = dist.new_group([1, 3])
    across, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
    results = []
    for group in (pair, across, *[odd] * (rank % 2)):
        tensor, ranks = _data(2), dist.get_process_group_ranks(group)
        dist.all_reduce(tensor, group=group)
        dist.broadcast(tensor.mul_(rank), ranks[1], group)
        results.append([tensor.tolist(), ranks, dist.get_rank(group), group.group_name])
    return results, dist.get_rank(odd), dist.get_world_size(odd)


def futures():
    work = dist.all_reduce(_data(2), async_op=True)
    doubled = work.get_future().then(
        lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()
    )
    result = doubled.wait()[0].tolist()
    work.wait()  # Gloo finishes the future before it marks the work.
    return result, work.is_completed()
