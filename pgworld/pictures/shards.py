"""A DTensor: who holds each part of the whole, and what each rank has."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pgworld.pictures import layout, reading
from pgworld.pictures.blocks import Block, Cards, Grid, Section, Tile
from pgworld.pictures.picture import Page
from pgworld.pictures.words import GAP, counted, elided, shape_text, size_text, value_lines
from pgworld.rank_sets import format_ranks, group_ranks

DTENSOR = "torch.distributed.tensor:DTensor"
MOST_VALUES = 256
_MOST_IN_A_ROW, _MOST_CARDS, _MOST_MESHES, _MOST_TILES = 32, 16, 4, 256
_REDUCTIONS = {"sum": np.sum, "avg": np.mean, "min": np.min, "max": np.max, "product": np.prod}


def is_small(shape: Sequence[int]) -> bool:
    return 0 < math.prod(shape) <= MOST_VALUES and max(shape, default=1) <= _MOST_IN_A_ROW


def dtensor(by_rank: dict[int, Any], values: bool = True) -> Page:
    meshes = {rank: reading.ranks_of(tensor.device_mesh) for rank, tensor in by_rank.items()}
    seen: collections.Counter[int] = collections.Counter()
    alike: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    for rank, tensor in by_rank.items():
        key = (meshes[rank].shape, meshes[rank].tobytes(), tuple(tensor.shape), tensor.dtype)
        owner = reading.rank_of(tensor.device_mesh)
        seen[owner] += 1  # A list may hold several DTensors of one rank.
        alike[*key, reading.placements_text(tensor), seen[owner]][owner] = tensor
    parts = [_Sharded(own, values, _MOST_TILES // min(len(alike), _MOST_MESHES)) for own in alike.values()]
    shown = parts[:_MOST_MESHES]
    data = {"local_shapes": {rank: shape for part in parts for rank, shape in part.shapes.items()}}
    sections = [Section(part.blocks(), f"{part.title}: {part.subtitle}" * (len(parts) > 1)) for part in shown]
    notes = list(dict.fromkeys(note for part in shown for note in part.notes()))
    if len(parts) == 1:
        return Page(parts[0].title, parts[0].subtitle, sections, notes, data)
    notes += [f"{counted(len(parts) - len(shown), 'more DTensor')} not shown."] * (len(parts) > len(shown))
    return Page(f"{len(parts)} separate DTensors", "", sections, notes, data)


def plain(by_rank: dict[int, Any], values: bool = True) -> Page:
    def card(rank: int) -> Tile:
        tensor = by_rank[rank]
        array = reading.values_of(tensor) if values and is_small(tensor.shape) else None
        return _card(rank, shape_text(tensor.shape, tensor.dtype), reading.bytes_of(tensor), array)

    tiles = [Tile(GAP, style="gap") if r is None else card(r) for r in elided(list(by_rank), _MOST_CARDS)]
    data = {"local_shapes": {rank: tuple(tensor.shape) for rank, tensor in by_rank.items()}}
    return Page("Each rank's tensor", "", [Cards(tiles)], data=data)


def _card(rank: int, form: str, size: int, array: Any, *details: str) -> Tile:
    lines = [] if array is None else value_lines(array.tolist())
    extent = f"{form}, {size_text(size) if size else 'empty'}"
    return Tile(f"rank {rank}", [rank], lines, [*details, extent], "solid" if size else "hollow")


class _Sharded:
    """One DTensor, from those ranks' parts of it that are at hand. The other ranks' shapes are worked out."""

    def __init__(self, tensors: dict[int, Any], values: bool, most_tiles: int) -> None:
        first = next(iter(tensors.values()))
        self.tensors, self.most_tiles = tensors, most_tiles
        self.shape, self.placements = tuple(first.shape), first.placements
        self.itemsize = first.dtype.itemsize
        self.mesh = reading.ranks_of(first.device_mesh)
        self.names = reading.dimension_names(first.device_mesh)
        self.cuts: list[list[layout.Cut]] = [[] for _ in self.shape]
        for mesh_dim, placement in enumerate(self.placements):
            if split := reading.split_factor_of(placement):
                self.cuts[placement.dim].append(layout.Cut(mesh_dim, self.mesh.shape[mesh_dim], split))
        self.partial = [dim for dim, placement in enumerate(self.placements) if placement.is_partial()]
        self.coordinates = dict(zip(self.mesh.ravel().tolist(), np.ndindex(self.mesh.shape)))
        actual = {r: tuple(reading.local_of(t).shape) for r, t in tensors.items() if r in self.coordinates}
        expected = {rank: self._expected_shape(at) for rank, at in self.coordinates.items()}
        self.shapes = expected | actual
        self.misshapen = [rank for rank, shape in actual.items() if shape != expected[rank]]
        found = {r: reading.values_of(tensors[r]) for r in actual if values and is_small(self.shape)}
        self.arrays = {rank: array for rank, array in found.items() if array is not None}
        self.disagreeing: set[int] = set()
        self.title = f"DTensor {shape_text(self.shape, first.dtype)}"
        on = f"a {'×'.join(map(str, self.mesh.shape))} mesh of " if self.mesh.ndim > 1 else ""  # noqa: RUF001
        self.subtitle = f"{reading.placements_text(first)} on {on}{format_ranks(self.coordinates)}"

    def _expected_shape(self, coordinate: Sequence[int]) -> tuple[int, ...]:
        return tuple(layout.local_size(size, cuts, coordinate) for size, cuts in zip(self.shape, self.cuts))

    def blocks(self) -> list[Block]:
        # Inside a rank, the others' values are unknown, and the whole already shows its own.
        own_only = self.arrays and len(self.tensors) == 1
        ranks = list(self.arrays) if own_only else sorted(self.coordinates)
        cards = [Tile(GAP, style="gap") if r is None else self._card(r) for r in elided(ranks, _MOST_CARDS)]
        return [*self._whole(), Cards(cards, "On this rank" if own_only else "On each rank")]

    def _card(self, rank: int) -> Tile:
        shape = self.shapes[rank]
        size = math.prod(shape) * self.itemsize
        at = ", ".join(f"{name}={place}" for name, place in zip(self.names, self.coordinates[rank]))
        array = self.arrays.get(rank) if is_small(shape) else None
        return _card(rank, shape_text(shape), size, array, *[at] * (self.mesh.ndim > 1))

    def _whole(self) -> list[Block]:
        """The last two dimensions are rows and columns. There is a panel for each part of those before."""
        if not math.prod(self.shape):
            return []
        leading = max(len(self.shape) - 2, 0)
        each = [self._leading_runs(dim) for dim in range(leading)]
        combinations = list(itertools.islice(itertools.product(*each), 13))
        panels = combinations[:12]
        side = min(max(math.isqrt(self.most_tiles // len(panels)), 2), 16)
        across = side if self.arrays else min(side, 8)  # Wider labels than values would not fit a page.
        most = (side, across)[leading - len(self.shape) :]
        axes = list(map(layout.runs, self.shape[leading:], self.cuts[leading:], most))
        grids: list[Block] = [self._panel(outer, axes) for outer in panels]
        grids += [Cards([Tile(GAP, style="gap")])] * (len(combinations) > len(panels))
        if leading:
            return [Section(grids, "")]
        grids[0].caption = "The whole tensor"
        return grids

    def _leading_runs(self, dim: int) -> list[layout.Run | None]:
        found = layout.runs(self.shape[dim], self.cuts[dim], 8)
        if not self.arrays or math.prod(self.shape[:-2]) > 12:
            return found
        # With values, a panel for each index reads better than matrices stacked inside a tile.
        runs = (layout.run_at(self.shape[dim], self.cuts[dim], index) for index in range(self.shape[dim]))
        return [
            layout.Run(index, index + 1, run.places, run.local_start + index - run.start)
            for index, run in enumerate(runs)
        ]

    def _panel(self, outer: Sequence[Any], axes: list[list[layout.Run | None]]) -> Block:
        if None in outer:
            return Cards([Tile(GAP, style="gap")])
        rows: list[Any] = [[run] for run in axes[0]] if len(axes) == 2 else [[]]
        columns: list[Any] = [[run] for run in axes[-1]] if axes else [[]]
        lines = [
            (
                _span(*row),
                [self._tile([*outer, *row, *column], len(rows), len(columns)) for column in columns],
            )
            for row in rows
        ]
        caption = f"[{', '.join(map(_span, outer))}, :, :]" if outer else ""
        return Grid([_span(*column) for column in columns], lines, caption)

    def _tile(self, runs: Sequence[Any], rows: int, columns: int) -> Tile:
        if None in runs:
            return Tile(GAP, style="gap")
        places = {dim: place for run in runs for dim, place in run.places.items()}
        cut = (slice(places[d], places[d] + 1) if d in places else slice(None) for d in range(self.mesh.ndim))
        holders = self.mesh[tuple(cut)]
        # One row for each copy, and in it, the terms of its reduction.
        terms = math.prod(self.mesh.shape[dim] for dim in self.partial)
        copies = np.moveaxis(holders, self.partial, range(-len(self.partial), 0)).reshape(-1, terms).tolist()
        ranks = sorted(holders.ravel().tolist())
        if self.partial:
            pending = (self.placements[dim] for dim in self.partial)
            ops = dict.fromkeys("norm" if hasattr(one, "norm_type") else one.reduce_op for one in pending)
            label = f"{' and '.join(ops)} of {format_ranks(copies[0])}"
            details = [f"{len(copies):,} copies"] * (len(copies) > 1)
        else:
            label, details = format_ranks(ranks), [f"{len(ranks):,} copies"] * (len(ranks) > 1)
        tile = Tile(label, ranks, self._values(runs, copies), details, "summed" if self.partial else "solid")
        if not self.arrays and runs:
            tile.width = 20 * runs[-1].size / self.shape[-1] if columns <= 8 else 0
            tile.height = 10 * runs[-2].size / self.shape[-2] if len(runs) >= 2 and rows <= 8 else 0
            if len(runs) > 2:  # Several panels share the line.
                tile.width, tile.height = tile.width / 2, tile.height / 2
        return tile

    def _values(self, runs: Sequence[layout.Run], copies: list[list[int]]) -> list[str]:
        window = tuple(slice(run.local_start, run.local_start + run.size) for run in runs)
        usable = self.arrays.keys() - set(self.misshapen)
        known = [terms for terms in copies if usable.issuperset(terms)]
        versions = [np.stack([self.arrays[rank][window] for rank in terms]) for terms in known]
        if not versions:
            return []
        if any(not np.array_equal(version, versions[0], equal_nan=True) for version in versions):
            self.disagreeing.update(rank for terms in known for rank in terms)
            return ["copies differ"]
        names = {reading.placement_text(self.placements[dim]) for dim in self.partial} or {"Partial(sum)"}
        reduce: Any = _REDUCTIONS.get(names.pop().removeprefix("Partial(").removesuffix(")"))
        if names or reduce is None:  # A norm or a masked sum, whose terms the cards still show.
            return []
        whole = reduce(versions[0], axis=0) if self.partial else versions[0][0]
        return value_lines(whole.tolist())

    def notes(self) -> list[str]:
        notes = []
        by_shape = group_ranks(sorted(self.shapes.items()))
        if len(by_shape) > 1:
            held = (
                f"{shape_text(shape)}{'' if math.prod(shape) else ' (empty)'} on {format_ranks(ranks)}"
                for ranks, shape in by_shape[:6]
            )
            notes.append(f"Uneven shards: {'; '.join(held)}{'; ' + GAP if len(by_shape) > 6 else '.'}")
        if any(cut.split_factor > 1 for cuts in self.cuts for cut in cuts):
            notes.append(
                "Strided: the dimension is first split into parts, and a rank holds a chunk of each."
            )
        if self.partial:
            notes.append(
                "Partial (stripes): each rank holds one term of a reduction that has not yet been done."
            )
        if outside := self.tensors.keys() - self.coordinates.keys():
            notes.append(f"Outside the mesh, with no data: {format_ranks(outside)}.")
        if self.misshapen:
            notes.append(
                f"The local shape on {format_ranks(self.misshapen)} is not what the placements imply."
            )
        if self.disagreeing:
            notes.append(
                f"Replicas should be equal, but the copies on {format_ranks(self.disagreeing)} differ."
            )
        return notes


def _span(*runs: layout.Run | None) -> str:
    if not runs or runs[0] is None:
        return GAP * len(runs)
    return str(runs[0].start) if runs[0].size == 1 else f"{runs[0].start}:{runs[0].stop}"
