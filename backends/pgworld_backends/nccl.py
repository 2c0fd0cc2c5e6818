"""torch's `ProcessGroupNCCL`, with a GPU and a thread for each rank."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
import torch.distributed as dist

from pgworld import Backend, BackendUnavailableError, Communicator, Options
from pgworld_backends.environment import native_variables
from pgworld_backends.torch_groups import TIMEOUT, Start, TorchCommunicator

_NUMBERS = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_ONE_MACHINE = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
# Otherwise torch's watchdog ends the process when an operation fails.
_SETTINGS = {**_ONE_MACHINE, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}


def _make_group(store: Any, rank: int, size: int, device: torch.device) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT
    newer = dist.ProcessGroupNCCL is getattr(torch._C._distributed_c10d, "ProcessGroupNCCL2", None)
    return dist.ProcessGroupNCCL(store, rank, size, options, **({"device_id": device} if newer else {}))


class NcclCommunicator(TorchCommunicator):
    """Any call to NCCL may block until the other members make theirs, so each is made on its GPU's thread."""

    devices: list[torch.device]

    def __init__(self, devices: list[torch.device], threads: list[ThreadPoolExecutor]) -> None:
        self.devices, self._threads = devices, threads
        self.groups: dict[int, Any] = {}
        store, size = dist.HashStore(), len(devices)

        def connect(rank: int) -> None:
            self.groups[rank] = _make_group(store, rank, size, devices[rank])

        with native_variables(_SETTINGS):
            self._on_threads(connect, range(size))
            # The older form reads its settings and connects only now.
            self.all_reduce([torch.zeros(1, device=device) for device in devices], "SUM")

    def _on_threads(self, action: Callable[[int], None], ranks: Sequence[int]) -> None:
        def perform(rank: int, stream: Any) -> None:
            torch.cuda.set_device(self.devices[rank])
            # pgworld hides its caller's writes from autograd and version counters, but not these threads'.
            with torch._C._AutoDispatchBelowADInplaceOrView(), torch.cuda.stream(stream):
                action(rank)

        # NCCL orders its work after the current stream, which is a different one on each thread.
        streams = {rank: torch.cuda.current_stream(self.devices[rank]) for rank in ranks}
        futures = [self._threads[rank].submit(perform, rank, streams[rank]) for rank in ranks]
        wait(futures)
        for future in futures:
            future.result()

    def reduces(self, dtype: torch.dtype, op: str) -> bool:
        return dtype in _NUMBERS and not op.startswith("B")

    def carries(self, dtype: torch.dtype) -> bool:
        return dtype in _NUMBERS

    def run(self, start: Start, ranks: Sequence[int] | None = None) -> None:
        def perform(rank: int) -> None:
            start(self.groups[rank], rank).wait()
            # Kernels of two groups that are in flight together can wait for each other for ever.
            torch.cuda.current_stream().synchronize()

        self._on_threads(perform, ranks or range(len(self.devices)))

    def close(self) -> None:
        self._on_threads(lambda rank: self.groups.pop(rank).shutdown(), range(len(self.devices)))


class NcclBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        _check_machine(options.world_size)
        self._threads = [ThreadPoolExecutor(1, "pgworld nccl") for _ in range(options.world_size)]

    @classmethod
    def version(cls) -> str:
        _check_machine(0)
        return "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))

    @classmethod
    def torch_backend(cls, options: Options) -> str:
        one_machine = options.host == "processes"
        _check_machine(options.world_size if one_machine else 1)
        if one_machine:
            os.environ.update(_ONE_MACHINE)
        return "nccl"

    def connect(self, ranks: Sequence[int]) -> Communicator:
        return NcclCommunicator([torch.device("cuda", r) for r in ranks], [self._threads[r] for r in ranks])

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()


def _check_machine(ranks: int) -> None:
    found = torch.cuda.device_count()
    if found < ranks:
        instead = (
            "backend='memory' with device='cuda', where ranks may share a GPU"
            if found
            else "backend='memory'"
        )
        raise BackendUnavailableError(
            f"NCCL needs a GPU for each rank: that is {ranks}, and torch sees {found} here. Use {instead}."
        )
    if not dist.is_nccl_available():
        raise BackendUnavailableError(
            f"torch {torch.__version__} was built without NCCL; use backend='memory'"
        )
