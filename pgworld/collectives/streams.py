"""Orders a collective on CUDA tensors against the streams of every rank that takes part.

One rank moves everyone's data, on its own stream. The others' inputs may still be in the making on their
streams, or on FSDP's side streams, and any stream may read the outputs next. So the GPUs are drained before
and after. That gives up overlap, but a collective that is done is then done for every stream and thread.
"""

from collections.abc import Sequence

import torch

from pgworld.collectives.call import Call


def drain(calls: Sequence[Call]) -> None:
    for device in {tensor.device for call in calls for tensor in call.tensors() if tensor.is_cuda}:
        torch.cuda.synchronize(device)
