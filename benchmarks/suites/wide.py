"""Every collective and each way of training, at sizes that nothing was tuned to."""

from collections.abc import Iterator
from functools import partial

from benchmarks.compare import compare
from benchmarks.harness import Row
from benchmarks.workloads import COLLECTIVES, collective, training

SIZES = {"4 B": 4, "256 KiB": 1 << 18, "64 MiB": 1 << 26}
# torch's threaded group has no reduce, send or recv.
NOT_THREADED = ("reduce", "send and recv", "pipeline")
TECHNIQUES = ("DDP", "FSDP1", "FSDP2", "tensor-parallel", "pipeline")


def rows() -> Iterator[Row]:
    for name in COLLECTIVES:
        threaded = name not in NOT_THREADED
        for size, ranks, steps in (("4 B", 2, 100), ("256 KiB", 8, 10), ("64 MiB", 4, 1), ("4 B", 256, 1)):
            if threaded or ranks < 256:
                make = partial(collective, name, SIZES[size])
                yield compare(f"{name}, {size}", make, ranks, steps, threaded=threaded, repeats=3)
    for technique in TECHNIQUES:
        options = {"threaded": technique not in NOT_THREADED, "floor": technique != "pipeline", "repeats": 3}
        tiny = partial(training, technique, width=48, blocks=6, batch=24)
        yield compare(f"{technique} step, tiny model", tiny, 3, 5, **options)
        # As many parameters as GPT-2's twelve blocks have.
        large = partial(training, technique, width=768, blocks=18, batch=128)
        yield compare(f"{technique} step, 85M parameters", large, 2, 1, **options)
