"""Each collective as UCC operations, for the members that live in this process: all of them, or one."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pgworld import Error, UnsupportedError
from pgworld.backend import ProcessCommunicator
from pgworld_backends.packing import counts, even, packed, unpacking
from pgworld_backends.ucc.teams import DATATYPES, TAGS, Kind, Request, Team, finish

_LONGEST_PAUSE = 0.01


class UccCommunicator(ProcessCommunicator):
    def __init__(self, teams: list[Team], size: int, seconds: float) -> None:
        self.teams, self.devices = teams, [torch.device("cpu")] * size
        self._aborted = False
        self._finish = partial(finish, seconds=seconds, pause=None if len(teams) == size else self._pause)
        self._finish([team.ready for team in teams])

    def _pause(self, waited: float) -> None:
        """The peers are other processes, which may need this core."""
        if self._aborted:
            raise Error("this operation was cancelled, because its group was aborted")
        time.sleep(min(waited / 20, _LONGEST_PAUSE))

    def _run(self, post: Callable[..., Request], *columns: Sequence[Any]) -> None:
        self._finish(list(map(post, self.teams, *columns)))

    def reduces(self, dtype: torch.dtype, op: str) -> bool:
        return dtype in DATATYPES

    def carries(self, dtype: torch.dtype) -> bool:
        return dtype in DATATYPES

    def all_reduce(self, tensors: list[Tensor], op: str) -> None:
        self._run(lambda team, own: team.post(Kind.ALLREDUCE, own, own, op, in_place=True), tensors)

    def reduce(self, tensors: list[Tensor], op: str, root: int) -> None:
        def post(team: Team, own: Tensor) -> Request:
            return team.post(
                Kind.REDUCE, own, own if team.rank == root else None, op, root, team.rank == root
            )

        self._run(post, tensors)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        self._run(lambda team, own: team.post(Kind.BCAST, own, root=root), tensors)

    def all_gather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
        if even(outputs[0]):
            with unpacking(outputs) as buffers:
                return self.all_gather_single(buffers, inputs)
        # UCC 1.8's allgatherv crashes on large host tensors.
        for team, row, own in zip(self.teams, outputs, inputs):
            row[team.rank].copy_(own)
        for rank, targets in enumerate(zip(*outputs)):
            self.broadcast(list(targets), rank)
        return None

    def all_gather_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        def post(team: Team, own: Tensor, whole: Tensor) -> Request:
            in_place = own.data_ptr() == whole.data_ptr() + team.rank * own.nbytes
            return team.post(Kind.ALLGATHER, own, whole, in_place=in_place)

        self._run(post, inputs, outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], op: str) -> None:
        def post(team: Team, row: list[Tensor], own: Tensor) -> Request:
            return team.post(Kind.REDUCE_SCATTERV, packed(row), (own, counts(row)), op)

        self._run(post, inputs, outputs)

    def reduce_scatter_single(self, outputs: list[Tensor], inputs: list[Tensor], op: str) -> None:
        self._run(lambda team, whole, own: team.post(Kind.REDUCE_SCATTER, whole, own, op), inputs, outputs)

    def gather(self, outputs: list[Tensor], inputs: list[Tensor], root: int) -> None:
        with unpacking([outputs] if outputs else []) as buffers:

            def post(team: Team, own: Tensor) -> Request:
                whole = (buffers[0], counts(outputs)) if team.rank == root else None
                return team.post(Kind.GATHERV, own, whole, root=root)

            self._run(post, inputs)

    def scatter(self, outputs: list[Tensor], inputs: list[Tensor], root: int) -> None:
        def post(team: Team, own: Tensor) -> Request:
            whole = (packed(inputs), counts(inputs)) if team.rank == root else None
            return team.post(Kind.SCATTERV, whole, own, root=root)

        self._run(post, outputs)

    def all_to_all(self, outputs: list[list[Tensor]], inputs: list[list[Tensor]]) -> None:
        def post(team: Team, sent: list[Tensor], received: list[Tensor], buffer: Tensor) -> Request:
            return team.post(Kind.ALLTOALLV, (packed(sent), counts(sent)), (buffer, counts(received)))

        with unpacking(outputs) as buffers:
            self._run(post, inputs, outputs, buffers)

    def all_to_all_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        self._run(lambda team, sent, received: team.post(Kind.ALLTOALL, sent, received), inputs, outputs)

    def barrier(self) -> None:
        self._run(lambda team: team.post(Kind.BARRIER))

    def transfer(self, output: Tensor, destination: int, input: Tensor, source: int) -> None:
        ends = ((self.teams[destination], output), (self.teams[source], input))
        self._finish(
            [team.post(Kind.BCAST, own, root=source, message=(destination, 0)) for team, own in ends]
        )

    def start_message(self, tensor: Tensor, destination: int, source: int, tag: int) -> Callable[[], None]:
        if tag not in TAGS:
            raise UnsupportedError(f"UCC takes tags from 0 to {TAGS[-1]:,}, not {tag}")
        request = self.teams[0].post(Kind.BCAST, tensor, root=source, message=(destination, tag))
        return lambda: self._finish([request])

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        self._run(Team.destroy)
