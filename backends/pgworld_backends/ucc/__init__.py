"""The real libucc, over shared memory. No build of torch that can be installed has `ProcessGroupUCC`."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from pgworld import Backend, Communicator, Options
from pgworld_backends.descriptors import check_descriptors
from pgworld_backends.torch_groups import TIMEOUT
from pgworld_backends.ucc import library
from pgworld_backends.ucc.communicator import UccCommunicator
from pgworld_backends.ucc.teams import Session, Team

_DESCRIPTORS_FOR_A_CONTEXT = 6


class UccBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._library = library.load()
        size = options.world_size
        check_descriptors(size * _DESCRIPTORS_FOR_A_CONTEXT, f"a UCC world of {size} ranks")
        self._session = Session(self._library)

    @classmethod
    def version(cls) -> str:
        return f"UCC {library.load().version}"

    @classmethod
    def torch_backend(cls, options: Options) -> str:
        from pgworld.backend import register

        session = Session(library.load())

        def connect(store: Any, rank: int, size: int, seconds: float) -> UccCommunicator:
            return UccCommunicator(
                [Team(session.library, session.context(0), store, rank, size)], size, seconds
            )

        return register("ucc", connect)

    def connect(self, ranks: Sequence[int]) -> Communicator:
        store, size = dist.HashStore(), len(ranks)
        contexts = list(map(self._session.context, ranks))
        teams = [Team(self._library, context, store, rank, size) for rank, context in enumerate(contexts)]
        return UccCommunicator(teams, size, TIMEOUT.total_seconds())

    def close(self) -> None:
        self._session.close()
