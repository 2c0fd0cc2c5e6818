import os

import pytest
import torch
from pgworld_backends.ucc import library

import pgworld

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _lacks_ucc():
    try:
        library.load()
    except pgworld.BackendUnavailableError:
        return os.environ.get("CI") != "true"  # CI installs it, so there these tests must fail.
    return False


needs_ucc = pytest.mark.skipif(_lacks_ucc(), reason="needs libucc; see docs/backends.md")
LIBRARIES = ["gloo", pytest.param("ucc", marks=needs_ucc)]


class TwoMethods(pgworld.Communicator):
    """The least that the protocol allows, on a library that knows few dtypes and no bitwise operations."""

    def reduces(self, dtype, op):
        return dtype in (torch.uint8, torch.int64, torch.float32, torch.float64) and not op.startswith("B")

    def carries(self, dtype):
        return dtype is torch.uint8

    def all_reduce(self, tensors, op):
        assert self.reduces(tensors[0].dtype, op)
        fold = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}[op]
        total = fold(torch.stack(tensors), 0)
        for tensor in tensors:
            tensor.copy_(total)

    def transfer(self, output, destination, input, source):
        assert destination != source and output.is_contiguous() and input.is_contiguous()
        output.copy_(input)


def backend_of(communicator):
    return type("TrialBackend", (pgworld.Backend,), {"connect": lambda self, ranks: communicator()})
