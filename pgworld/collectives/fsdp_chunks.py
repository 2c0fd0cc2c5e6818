"""FSDP2 cuts each parameter into a chunk for every rank, and looks at two of them.

With thousands of ranks that is nearly all of its start-up, so on `fake` they are cut when asked for.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pgworld.isolation.rank import current_state
from pgworld.patching import Patches


class Chunks(Sequence[Tensor]):
    """`torch.chunk`, filled up to `count` with empty tensors."""

    def __init__(self, tensor: Tensor, count: int, dim: int) -> None:
        self._tensor, self._count, self._dim = tensor, count, dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        length = self._tensor.size(self._dim)
        step = -(-length // self._count)
        start = range(self._count)[index] * step
        if start >= length > 0:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(step, length - start))


def _chunk(original: Callable[..., Any], tensor: Tensor, num_chunks: int, dim: int) -> Sequence[Tensor]:
    state = current_state()
    if state is None or state.endpoint.exchange.options.real_values:
        return original(tensor, num_chunks, dim)
    return Chunks(tensor, num_chunks, dim)


def install(patches: Patches) -> None:
    patches.wrap_once_imported("torch.distributed.fsdp._fully_shard._fsdp_param:_chunk_with_empty", _chunk)
