"""What a call would put on a network. `docs/pictures.md` gives the same formulas."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pgworld.trace.matching import GroupNumbers
from pgworld.trace.records import Record


class Load(NamedTuple):
    """One rank's part in one call."""

    destinations: Sequence[int] = ()
    sizes: Sequence[float] = ()
    """The bytes that it sends to each of `destinations`."""
    received: float = 0
    steps: int = 0
    """How many times it pays the latency."""
    kept: float = 0
    """The part of `sizes` that is for the rank itself."""

    @property
    def sent(self) -> float:
        return sum(self.sizes) - self.kept


def blocks(sizes: Sequence[int], count: int) -> Sequence[float]:
    """The bytes for each of `count` members, given a list of tensors with one for each."""
    return sizes if len(sizes) == count else [sum(sizes[member::count]) for member in range(count)]


def load_of(record: Record) -> Load:
    kind, members, count = record.kind, record.members, len(record.members)
    inputs, outputs = record.input_bytes, record.output_bytes
    if count == 1 or record.peer == record.rank:
        return Load()
    if kind in ("send", "recv"):
        if record.peer is None:  # A receive from any rank, which nothing answered.
            return Load()
        return Load([record.peer], [sum(inputs)], 0, 1) if kind == "send" else Load((), (), sum(outputs), 1)
    own = members.index(record.rank)
    after, before = (own + 1) % count, (own - 1) % count
    ring = [members[after]]

    def all_but(sizes: Sequence[int], member: int) -> float:
        one = sum(sizes[member::count]) if record.op == kind else sum(sizes) / count
        return sum(sizes) - one

    def to_others(sizes: Sequence[int], received: float) -> Load:
        each = blocks(sizes, count)
        return Load(members, each, received, count - 1, each[own])

    size, is_root = sum(inputs), record.rank == record.root
    match kind:
        case "all_reduce":
            moved = 2 * size * (count - 1) / count
            return Load(ring, [moved], moved, 2 * (count - 1))
        case "all_gather":
            return Load(ring, [all_but(outputs, after)], all_but(outputs, own), count - 1)
        case "reduce_scatter":
            return Load(ring, [all_but(inputs, own)], all_but(inputs, before), count - 1)
        case "broadcast":
            return Load(ring, [size * (ring[0] != record.root)], size * (not is_root), count - 1)
        case "reduce":
            return Load(ring, [size * (not is_root)], size * (members[before] != record.root), count - 1)
        case "gather" if is_root:
            return Load((), (), all_but(outputs, own), count - 1)
        case "gather":
            return Load([record.root or 0], [size], 0, 1)
        case "scatter":
            return to_others(inputs, 0) if is_root else Load((), (), sum(outputs), 1)
        case "all_to_all":
            return to_others(inputs, sum(outputs) - sum(outputs[own::count]))
    return Load(steps=(count - 1).bit_length())  # A barrier.


def loads(records: Sequence[Record]) -> Iterator[tuple[Record, int, Load]]:
    """Each distinct call, how often it was made, and its load. Training makes the same calls many times."""
    number_of = GroupNumbers()
    alike: dict[Any, list[Record]] = collections.defaultdict(list)
    for r in records:
        alike[r.rank, r.op, r.group, number_of(r), r.input_bytes, r.output_bytes, r.root, r.peer].append(r)
    for same in alike.values():
        yield same[0], len(same), load_of(same[0])


def bytes_between(records: Sequence[Record]) -> dict[tuple[int, int], int]:
    """By sender and receiver."""
    # An all_to_all has a size for each of hundreds of ranks, so those with one route are added up by column.
    routes: dict[tuple[int, tuple[int, ...]], list[Sequence[float]]] = collections.defaultdict(list)
    for record, times, load in loads(records):
        sizes = load.sizes if times == 1 else [times * size for size in load.sizes]
        routes[record.rank, tuple(load.destinations)].append(sizes)
    totals: dict[tuple[int, int], float] = collections.defaultdict(float)
    for (rank, destinations), rows in routes.items():
        for destination, size in zip(destinations, map(sum, zip(*rows))):
            totals[rank, destination] += size
    return {pair: round(size) for pair, size in totals.items() if size and pair[0] != pair[1]}
