"""What Gloo and NCCL share: each member has one of torch's own backend objects."""

import abc
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgworld import Communicator
from pgworld.backend import spare_all_but
from pgworld_backends.packing import counts, even, packed, unpacking

TIMEOUT = timedelta(minutes=10)
"""Nobody waits for a late rank here, so this bounds only a library that has failed."""
Start = Callable[[Any, int], Any]
"""Is given a member's backend object and its rank, and returns the `Work` that it started."""
_c10d = torch._C._distributed_c10d


def _options(kind: Any, op: str | None = None, root: int | None = None) -> Any:
    options = kind()
    if op is not None:
        options.reduceOp = getattr(dist.ReduceOp, op)
    if root is not None:
        options.rootRank = root
    return options


class TorchCommunicator(Communicator):
    @abc.abstractmethod
    def run(self, start: Start, ranks: Sequence[int] | None = None) -> None:
        """Start an operation on these members, or on all, and see it through."""

    def all_reduce(self, tensors: list[Tensor], op: str) -> None:
        options = _options(_c10d.AllreduceOptions, op)
        self.run(lambda group, rank: group.allreduce([tensors[rank]], options))

    def reduce(self, tensors: list[Tensor], op: str, root: int) -> None:
        # Gloo leaves partial sums on the other ranks.
        options, spared = _options(_c10d.ReduceOptions, op, root), spare_all_but(root, tensors)
        self.run(lambda group, rank: group.reduce([spared[rank]], options))

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        options = _options(_c10d.BroadcastOptions, root=root)
        self.run(lambda group, rank: group.broadcast([tensors[rank]], options))

    def all_gather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
        if not even(inputs):
            return super().all_gather(outputs, inputs)
        return self.run(lambda group, rank: group.allgather([outputs[rank]], [inputs[rank]]))

    def all_gather_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        self.run(lambda group, rank: group._allgather_base(outputs[rank], inputs[rank]))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], op: str) -> None:
        if not even(outputs):
            return super().reduce_scatter(outputs, inputs, op)
        return self.reduce_scatter_single(
            [output.view(-1) for output in outputs], list(map(packed, inputs)), op
        )

    def reduce_scatter_single(self, outputs: list[Tensor], inputs: list[Tensor], op: str) -> None:
        options = _options(_c10d.ReduceScatterOptions, op)
        self.run(lambda group, rank: group._reduce_scatter_base(outputs[rank], inputs[rank], options))

    def gather(self, outputs: list[Tensor], inputs: list[Tensor], root: int) -> None:
        if not even(inputs):
            return super().gather(outputs, inputs, root)
        options = _options(_c10d.GatherOptions, root=root)
        return self.run(lambda group, rank: group.gather([outputs] * (rank == root), [inputs[rank]], options))

    def scatter(self, outputs: list[Tensor], inputs: list[Tensor], root: int) -> None:
        if not even(outputs):
            return super().scatter(outputs, inputs, root)
        options = _options(_c10d.ScatterOptions, root=root)
        return self.run(
            lambda group, rank: group.scatter([outputs[rank]], [inputs] * (rank == root), options)
        )

    def all_to_all(self, outputs: list[list[Tensor]], inputs: list[list[Tensor]]) -> None:
        sent, options = list(map(packed, inputs)), _c10d.AllToAllOptions()
        with unpacking(outputs) as received:
            self.run(
                lambda group, rank: group.alltoall_base(
                    received[rank], sent[rank], counts(outputs[rank]), counts(inputs[rank]), options
                )
            )

    def transfer(self, output: Tensor, destination: int, input: Tensor, source: int) -> None:
        def start(group: Any, rank: int) -> Any:
            return group.send([input], destination, 0) if rank == source else group.recv([output], source, 0)

        self.run(start, (destination, source))
