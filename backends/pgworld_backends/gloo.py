"""torch's `ProcessGroupGloo`, one for each member of a group, connected over loopback."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pgworld import Backend, BackendUnavailableError, Communicator, Options
from pgworld_backends.descriptors import check_descriptors
from pgworld_backends.torch_groups import TIMEOUT, Start, TorchCommunicator

_INTEGERS = {torch.int8, torch.uint8, torch.int32, torch.int64}
_NUMBERS = {*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64}


def _check_descriptors(size: int) -> None:
    check_descriptors(size * (size + 3), f"a Gloo group of {size} ranks")


def _all_at_once(action: Callable[[int], object], size: int) -> None:
    errors: list[Exception] = []

    def attempt(rank: int) -> None:
        try:
            action(rank)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=attempt, args=(rank,), name="pgworld gloo") for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


class GlooCommunicator(TorchCommunicator):
    def __init__(self, loops: list[Any]) -> None:
        size = len(loops)
        _check_descriptors(size)
        self.devices = [torch.device("cpu")] * size
        self.groups: dict[int, Any] = {}
        store = dist.HashStore()

        def connect(rank: int) -> None:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [loops[rank]]
            options._timeout, options._threads = TIMEOUT, 1
            self.groups[rank] = dist.ProcessGroupGloo(store, rank, size, options)

        _all_at_once(connect, size)

    def reduces(self, dtype: torch.dtype, op: str) -> bool:
        return dtype in _NUMBERS

    def carries(self, dtype: torch.dtype) -> bool:
        return dtype in _NUMBERS

    def run(self, start: Start, ranks: Sequence[int] | None = None) -> None:
        for work in [start(self.groups[rank], rank) for rank in ranks or range(len(self.groups))]:
            work.wait()

    def barrier(self) -> None:
        self.run(lambda group, rank: group.barrier())

    def close(self) -> None:
        # Closing a connection waits for a tick of its event loop, so one after another would take seconds.
        _all_at_once(self.groups.__delitem__, len(self.groups))


class GlooBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        _check_built()
        _check_descriptors(options.world_size)
        # A Gloo device is a listener and an event loop. More of them than cores only make closing slow.
        self._loops = {
            number: dist.ProcessGroupGloo.create_device(hostname="127.0.0.1", lazy_init=False)
            for number in range(min(options.world_size, max((os.cpu_count() or 1) // 2, 1)))
        }

    @classmethod
    def torch_backend(cls, options: Options) -> str:
        _check_built()
        if options.host == "processes":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        return "gloo"

    def connect(self, ranks: Sequence[int]) -> Communicator:
        return GlooCommunicator([self._loops[rank % len(self._loops)] for rank in ranks])

    def close(self) -> None:
        _all_at_once(self._loops.__delitem__, len(self._loops))


def _check_built() -> None:
    if not dist.is_gloo_available():
        raise BackendUnavailableError(
            f"torch {torch.__version__} was built without Gloo; use backend='memory'"
        )
