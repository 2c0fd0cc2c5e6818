"""One rank's part in one collective, send or receive."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from pgworld.operations import KINDS
from pgworld.scheduler import Strand
from pgworld.source import Site

if TYPE_CHECKING:
    from pgworld.collectives.groups import Member, Round

Spec = tuple[torch.dtype, torch.Size, bool | None]
"""A tensor's dtype, its shape, and whether it is contiguous (None if it is sparse)."""


class Signature(NamedTuple):
    """All that members must agree on. It holds no tensors.

    `inputs` and `outputs` have an entry for each part of a coalesced call: a `Spec`, a list of them, or None.
    """

    kind: str
    root: int | None
    reduce_op: str | None
    device: str
    inputs: list[Any]
    outputs: list[Any]


def spec_of(entry: Any) -> Any:
    """An entry is one tensor, a list with one for each member of the group, or None."""
    if entry is None:
        return None
    if type(entry) is list:
        return [(tensor.dtype, tensor.shape, tensor.is_contiguous()) for tensor in entry]
    return entry.dtype, entry.shape, entry.is_contiguous()


def _sparse_spec(tensor: Any) -> Spec:
    return tensor.dtype, tensor.shape, None


def each_tensor(entries: Sequence[Any]) -> Iterator[Any]:
    """Works on specs too."""
    for entry in entries:
        if type(entry) is list:
            yield from entry
        elif entry is not None:
            yield entry


class Call:
    """For an operation in place, `outputs` is `inputs`. `root` and `peer` are ranks within the group."""

    # With slots, and no defaults on the class, Python reads and writes these three times as fast.
    __slots__ = (
        *("op", "member", "inputs", "outputs", "signature", "peer", "tag", "factor", "members", "label"),
        *("timeout", "site", "direct", "strand", "sequence_number", "round", "done", "put_off", "error"),
        *("settled", "waiters", "issued_at", "resumed_at", "run", "busy_before", "busy_before_wait"),
        *("before", "after", "record"),
    )
    site: Site
    strand: Strand

    def __init__(
        self,
        op: str,
        member: "Member",
        device: str,
        inputs: list[Any],
        outputs: list[Any],
        root: int | None = None,
        reduce_op: str | None = None,
    ) -> None:
        self.op = op
        self.member = member
        self.inputs = inputs
        self.outputs = outputs
        sent = [*map(_sparse_spec if "sparse" in device else spec_of, inputs)]
        received = sent if outputs is inputs else [*map(spec_of, outputs)]
        self.signature = _new_tuple(Signature, (KINDS.get(op, op), root, reduce_op, device, sent, received))
        self.peer: int | None = None
        self.tag = 0
        self.factor: Any = None
        """Of `PREMUL_SUM`."""
        self.members: tuple[int, ...] | None = None
        """Of `new_group`."""
        self.label: str | None = None
        """Under `strict`: the FSDP module that the call is for."""
        self.timeout: float | None = None

        self.direct = True
        """Whether the program called `torch.distributed` itself, and not through DDP, DTensor or the like."""
        self.sequence_number = 0
        self.round: Round | None = None
        """The calls that this one belongs with, until it is settled."""
        self.done = False
        """The data has moved, or `error` says why it never will."""
        self.put_off = False
        """Matched, but a schedule lets the data move later."""
        self.error: BaseException | None = None
        self.settled = False
        """The rank knows that the call is done."""
        self.waiters: tuple[Strand, ...] = ()

        self.issued_at = self.busy_before = 0.0
        self.resumed_at: float | None = None
        self.busy_before_wait: float | None = None
        self.run = 0
        self.before: Any = None
        self.after: Any = None
        self.record: Any = None

    @property
    def rank(self) -> int:
        return self.member.endpoint.rank

    @property
    def point_to_point(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def writes(self) -> bool:
        """Whether the operation changes this rank's outputs."""
        kind, root = self.signature[:2]
        if kind == "broadcast":
            return self.member.rank != root
        return self.member.rank == root if kind in ("reduce", "gather") else kind != "send"

    def can_finish(self) -> bool:
        return self.done or self.put_off

    def release(self) -> None:
        """The rank is done with the call. The trace keeps it, but not its tensors."""
        self.settled = True
        self.round = None
        self.waiters = ()
        self.inputs = self.outputs = _NOTHING

    def tensors(self) -> Iterator[Tensor]:
        return each_tensor(self.inputs if self.outputs is self.inputs else self.inputs + self.outputs)


_new_tuple = tuple.__new__
_NOTHING: list[Any] = []
