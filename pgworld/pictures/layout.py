"""Which rank holds which indices of one dimension. The cost does not grow with the tensor's size."""

from collections.abc import Sequence
from typing import NamedTuple


class Cut(NamedTuple):
    """One dimension of the mesh, sharding this dimension of the tensor."""

    mesh_dim: int
    ways: int
    split_factor: int
    """The tensor is first split into this many parts, and a rank holds its chunk of each."""


class Run(NamedTuple):
    """Neighbouring indices that the same ranks hold."""

    start: int
    stop: int
    places: dict[int, int]
    """The holders' coordinate on each of the mesh's dimensions that cuts."""
    local_start: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def _chunk(size: int, ways: int, place: int) -> int:
    """The length of a piece of `torch.chunk`, which leaves the last ones short or empty."""
    full = -(-size // ways)
    return max(min(full, size - place * full), 0)


def _held(size: int, cut: Cut, place: int) -> int:
    part = _chunk(size, cut.split_factor, 0)
    whole, rest = divmod(size, part) if part else (0, 0)
    return whole * _chunk(part, cut.ways, place) + _chunk(rest, cut.ways, place)


def local_size(size: int, cuts: Sequence[Cut], coordinate: Sequence[int]) -> int:
    for cut in cuts:
        size = _held(size, cut, coordinate[cut.mesh_dim])
    return size


def run_at(size: int, cuts: Sequence[Cut], index: int) -> Run:
    local, behind, ahead, places = index, index, size - index, {}
    for cut in cuts:
        full_part = _chunk(size, cut.split_factor, 0)
        part, offset = divmod(local, full_part)
        part_size = _chunk(size, cut.split_factor, part)
        place, within = divmod(offset, _chunk(part_size, cut.ways, 0))
        behind, ahead = min(behind, within), min(ahead, _chunk(part_size, cut.ways, place) - within)
        local, size = part * _chunk(full_part, cut.ways, place) + within, _held(size, cut, place)
        places[cut.mesh_dim] = place
    return Run(index - behind, index + ahead, places, local - behind)


def runs(size: int, cuts: Sequence[Cut], most: int) -> list[Run | None]:
    """In order. If there are more than `most`: the first few, None, and the last."""
    found: list[Run] = []
    while len(found) <= most and (index := found[-1].stop if found else 0) < size:
        found.append(run_at(size, cuts, index))
    if len(found) <= most:
        return list(found)
    return [*found[: max(min(most // 2, 4), 1)], None, run_at(size, cuts, size - 1)]
