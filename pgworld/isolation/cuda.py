"""With `device="cuda"`: each rank's GPU, stream and generators, and names for GPUs that are not there."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pgworld.errors import BackendUnavailableError
from pgworld.isolation.slots import Slot, Spread, same
from pgworld.options import Options
from pgworld.patching import Patches
from pgworld.scheduler import current

# Each of these has its own reference to the function that turns a device into a number.
_RESOLVERS = (
    "torch.cuda",
    "torch.cuda.memory",
    "torch.accelerator",
    "torch.accelerator.memory",
    "torch.nn.parallel.distributed",
)
_TAKE_A_DEVICE_FIRST = (torch.Tensor.to, torch.Tensor.cuda)
_patched: set[Patches] = set()


def fold(device: Any, count: int) -> Any:
    """The GPU that stands for `device` on a machine with `count` of them. Anything else stays as it is."""
    if type(device) is int:
        return device % count if device >= count else device
    if isinstance(device, str) and device.startswith("cuda:"):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type == "cuda" and (device.index or 0) >= count:
        return torch.device("cuda", device.index % count)
    return device


class FoldDevices(TorchFunctionMode):
    """Lets a script written for a GPU to each rank say `model.to(rank)` or `device=f"cuda:{rank}"`."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": fold(kwargs["device"], self.count)}
        elif len(args) > 1 and function in _TAKE_A_DEVICE_FIRST:
            args = (args[0], fold(args[1], self.count), *args[2:])
        return function(*args, **kwargs)


class Gpus:
    """Deals one world's ranks over the GPUs."""

    def __init__(self, options: Options, patches: Patches) -> None:
        torch.cuda.init()
        self.count = torch.cuda.device_count()
        self._shared = options.world_size > self.count
        self.streams = {rank: torch.cuda.Stream(rank % self.count) for rank in options.running_ranks}
        self._last: Any = None
        if patches not in _patched:
            _patched.add(patches)
            patches.on_undo(functools.partial(_patched.remove, patches))
            patches.wrap("torch.cuda:default_stream", _default_stream)
            for module in _RESOLVERS:
                patches.wrap(f"{module}:_get_device_index", _device_index)

    def slots(self) -> list[Slot]:
        return [
            Slot(each.get_state, each.set_state, same, Spread.NOBODY)
            for each in torch.cuda.default_generators
        ]

    def enter_thread(self, rank: int) -> None:
        """The current device and stream are a thread's own already."""
        torch.cuda.set_device(rank % self.count)
        torch.cuda.set_stream(self.streams[rank])
        if self._shared:
            FoldDevices(self.count).__enter__()

    def leave_thread(self) -> None:
        """Otherwise C++ would free the mode after Python has let go of the thread."""
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()

    def seed(self) -> None:
        """Called in a rank, once its CPU generator has been seeded."""
        torch.cuda.manual_seed_all(torch.initial_seed())

    def hand_over(self, rank: int) -> None:
        """Ranks can share a tensor through a library's cache, so their kernels keep the order of turns."""
        stream = self.streams[rank]
        if self._last is not None and self._last is not stream and self._shared:
            stream.wait_stream(self._last)
        self._last = stream

    def drain(self) -> None:
        """Between the caller's work and the ranks', which are on different streams."""
        for index in {stream.device_index for stream in self.streams.values()}:
            torch.cuda.synchronize(index)


def gpus_for(options: Options, patches: Patches) -> Gpus | None:
    if options.device != "cuda":
        return None
    if torch.cuda.is_available():
        return Gpus(options, patches)
    if not options.real_values:
        return None  # Fake tensors need no GPU.
    reason = "sees no GPU" if torch.version.cuda else "was built without CUDA"
    raise BackendUnavailableError(
        f"device='cuda' needs a GPU, but torch {torch.__version__} {reason}; use device='cpu'"
    )


def _callers_gpus() -> tuple[Gpus | None, int]:
    strand: Any = current()
    return (strand.owner.isolation.gpus, strand.owner.rank) if strand else (None, 0)


def _device_index(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    index, (gpus, _) = original(*args, **kwargs), _callers_gpus()
    return fold(index, gpus.count) if gpus else index


def _default_stream(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Code that orders a side stream against the default one means the stream that it otherwise runs on."""
    stream, (gpus, rank) = original(*args, **kwargs), _callers_gpus()
    return gpus.streams[rank] if gpus and gpus.streams[rank].device == stream.device else stream
