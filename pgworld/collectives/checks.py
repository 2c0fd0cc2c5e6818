"""Whether the members of a round agree. No backend ever sees a round that fails here."""

import itertools
from collections.abc import Iterator
from typing import Any

from pgworld.collectives import reports
from pgworld.collectives.call import Call, Signature, each_tensor
from pgworld.collectives.groups import Agreement, Round
from pgworld.errors import MismatchError
from pgworld.isolation.intra_op import LARGE_BYTES

Block = tuple[Any, float]
"""The dtype and element count of what goes from one rank to another."""
_HEADER = ("operation", "root", "reduce op", "device type")


def inspect(round: Round) -> MismatchError | None:
    """Check a round that every member has reached, and note how it can be moved."""
    calls = round.calls
    agreed, signatures = calls[0].member.group.agreed, [call.signature for call in calls]
    for agreement in agreed:
        if agreement.signatures == signatures:
            break
    else:
        uniform = signatures.count(signatures[0]) == len(signatures)
        if error := disagreement(calls) or flow_mismatch(calls, uniform):
            return error
        agreed.appendleft(agreement := _agreement_on(signatures, uniform))
    round.agreement = agreement
    for call, signature in zip(calls, agreement.signatures):
        call.signature = signature  # The trace keeps the calls, and need not keep every copy of this.
    return _shared_memory(calls) if signature.inputs and not agreement.sparse else None


def _agreement_on(signatures: list[Signature], uniform: bool) -> Agreement:
    first = signatures[0]
    specs = [spec for each in ([first] if uniform else signatures) for spec in _specs(each)]
    return Agreement(
        [first] * len(signatures) if uniform else signatures,
        plain=_is_plain(first, specs),
        large=any(shape.numel() * dtype.itemsize >= LARGE_BYTES for dtype, shape, _ in specs),
        sparse=first.device.startswith("sparse"),
        on_gpu=first.device.endswith("cuda"),
    )


def disagreement(calls: list[Call]) -> MismatchError | None:
    """What can be judged before every member has arrived."""
    for index, field in enumerate(_HEADER):
        if (index or not calls[0].point_to_point) and len({call.signature[index] for call in calls}) > 1:
            return reports.mismatch(calls, field)
    if len({len(call.signature.inputs) for call in calls}) > 1:
        return reports.mismatch(calls, "number of tensors")
    return None


def _specs(signature: Signature) -> Iterator[Any]:
    return each_tensor(signature.inputs + signature.outputs)


def _is_plain(signature: Signature, specs: list[Any]) -> bool:
    if not all(contiguous for _, _, contiguous in specs):
        return False
    flat = all(len(shape) == 1 for _, shape, _ in specs)
    joined = signature.inputs is not signature.outputs and not any(
        type(s) is list for s in signature.inputs + signature.outputs
    )
    return flat or (not joined and len({shape for _, shape, _ in specs}) == 1)


def _block(spec: Any) -> Block:
    return spec[0], spec[1].numel()


def _block_for(spec: Any, rank: int, count: int) -> Block:
    """Of a list with a tensor for each of `count` ranks, or of one tensor that is split evenly among them."""
    return _block(spec[rank]) if type(spec) is list else (spec[0], spec[1].numel() / count)


def _flows(calls: list[Call], part: int, uniform: bool) -> Iterator[tuple[Call, Block, Call, Block]]:
    """Each sender and what it offers, with a receiver and what that expects. Repeats may be left out."""
    first = calls[0]
    kind, root, count = first.signature.kind, first.signature.root, len(first.member.group.ranks)
    sent = {call: call.signature.inputs[part] for call in calls}
    received = {call: call.signature.outputs[part] for call in calls}
    some = calls[:1] if uniform else calls
    at_root = [call for call in calls if call.member.rank == root]
    if kind in ("all_gather", "gather"):
        for receiver, call in itertools.product(some if root is None else at_root, calls):
            yield call, _block(sent[call]), receiver, _block_for(received[receiver], call.member.rank, count)
    elif kind in ("reduce_scatter", "scatter"):
        for sender, call in itertools.product(some if root is None else at_root, calls):
            yield sender, _block_for(sent[sender], call.member.rank, count), call, _block(received[call])
    elif kind == "all_to_all":
        pairs = (
            [*itertools.product(some, calls), *itertools.product(calls, some)]
            if uniform
            else itertools.product(calls, calls)
        )
        for sender, receiver in pairs:
            offer = _block_for(sent[sender], receiver.member.rank, count)
            yield sender, offer, receiver, _block_for(received[receiver], sender.member.rank, count)
    else:
        yield from ((first, _block(sent[first]), call, _block(received[call])) for call in calls)


def flow_mismatch(calls: list[Call], uniform: bool) -> MismatchError | None:
    for part in range(len(calls[0].signature.inputs)):
        for sender, offered, receiver, expected in _flows(calls, part, uniform):
            if offered != expected:
                sizes = "split sizes" if sender.signature.kind == "all_to_all" else "element count"
                verbs = (
                    ("passes", "passes")
                    if sender.signature.inputs is sender.signature.outputs and not sender.point_to_point
                    else ("sends", "expects")
                )
                detail = (
                    f"Rank {sender.rank} {verbs[0]} {reports.amount(*offered)}, "
                    f"but rank {receiver.rank} {verbs[1]} {reports.amount(*expected)}."
                )
                return reports.mismatch(calls, "dtype" if offered[0] != expected[0] else sizes, detail)
    if (
        calls[0].signature.device.startswith("sparse")
        and len({call.signature.inputs[0][1] for call in calls}) > 1
    ):
        return reports.mismatch(calls, "shape")
    return None


def _shared_memory(calls: list[Call]) -> MismatchError | None:
    """Processes cannot share a buffer, but ranks that reach one through something shared can."""
    spans = []
    for index, call in enumerate(calls):
        for entry in call.outputs:
            # One tensor of a list stands for the rest: checking them all would cost as much as the copies.
            tensor = entry[0] if type(entry) is list else entry
            if tensor is not None and (size := tensor.nbytes):
                spans.append((tensor.data_ptr(), size if tensor.is_contiguous() else 1, index))
    spans.sort()
    end = earlier = 0
    for start, size, index in spans:
        if start < end and calls[index].member is not calls[earlier].member:
            return reports.mismatch([calls[earlier], calls[index]], "memory")
        end, earlier = start + size, index
    return None
