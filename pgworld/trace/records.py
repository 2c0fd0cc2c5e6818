"""One record for each call that a rank made."""

import functools
from dataclasses import dataclass, field
from typing import Any

from pgworld.operations import KINDS
from pgworld.source import Site


@dataclass(frozen=True, slots=True)
class Record:
    """Ranks are global. Times are `time.perf_counter()` seconds. Records can be pickled."""

    rank: int
    op: str
    group: str
    members: tuple[int, ...]
    sequence_number: int
    """Among the group's collectives, or for a send or receive, among this rank's messages in the group."""
    shape: tuple[int, ...] | None
    """Of the rank's first input, or of its first output if it has no input."""
    dtype: str | None
    input_bytes: tuple[int, ...]
    """One number for each tensor. With a list of tensors, or split sizes, that is one for each member."""
    output_bytes: tuple[int, ...]
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    file: str | None = None
    line: int | None = None
    run: int = 0
    """Which of the world's runs made the call, from 1."""
    busy_before: float = 0.0
    """How long the rank had worked, in this run, before the call. Waiting for others does not count."""
    busy_before_wait: float | None = None
    """The same, before it began to wait for the call. None if it never did."""
    issued_at: float = 0.0
    before: Any = field(default=None, compare=False, repr=False)
    """With `trace_data`: copies of the rank's inputs before the data moved, as a list."""
    after: Any = field(default=None, compare=False, repr=False)

    @property
    def bytes(self) -> int:
        """The size of the rank's message: the larger of its inputs and its outputs."""
        return max(sum(self.input_bytes), sum(self.output_bytes))

    @property
    def kind(self) -> str:
        """The operation whatever its layout: `all_gather` for `all_gather_into_tensor` too."""
        return KINDS.get(self.op, self.op)

    @property
    def source(self) -> str:
        """`train.py:31`, or `Cell In[3]:2` in IPython."""
        return _place(self.file, self.line) if self.file and self.line else ""


@functools.lru_cache(maxsize=4096)
def _place(file: str, line: int) -> str:
    return Site(compile("", file, "exec"), line, ()).place
