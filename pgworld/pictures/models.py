"""A model: each parameter's placement, and each rank's bytes."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pgworld.pictures import reading
from pgworld.pictures.blocks import Bar, Table
from pgworld.pictures.palette import colour_of
from pgworld.pictures.picture import Page
from pgworld.pictures.words import GAP, clipped, counted, elided, shape_text, size_text
from pgworld.rank_sets import format_ranks

_MOST_ROWS, _MOST_COLUMNS, _MOST_SINGLE_RANKS = 64, 8, 4
_PLAIN = {
    "local": "an ordinary tensor, not a DTensor.",
    "flat shard": "a rank's part of what FullyShardedDataParallel has flattened.",
}
_Key = tuple[str, str, str]
"""A parameter's name, its dtype and shape, and its placement."""


def model(by_rank: dict[int, Any]) -> Page:
    held, whole = _survey(by_rank)
    totals = {rank: sum(sizes.get(rank, 0) for sizes in held.values()) for rank in by_rank}
    data = {"bytes": totals, "placements": {name: placement for name, _, placement in held}}
    rows = {key: [sizes.get(rank) for rank in by_rank] for key, sizes in held.items()}
    if len(rows) > _MOST_ROWS:
        rows = _merge_layers(rows)
    columns = _columns(list(by_rank), list(rows.values()))
    largest = max((size or 0 for sizes in rows.values() for size in sizes), default=0)

    def bars(sizes: list[int | None], full: int) -> list[str | Bar]:
        return [GAP if column is None else _bar(sizes[column[0]], full, column[1][0]) for column in columns]

    lines = [
        [GAP] if row is None else [clipped(row[0][0]), *row[0][1:], *bars(row[1], largest)]
        for row in elided(list(rows.items()), _MOST_ROWS)
    ]
    header = ["parameter", "shape", "placement", *(format_ranks(c[1]) if c else GAP for c in columns)]
    footer = ["total", "", "", *bars(list(totals.values()), max(totals.values()))]
    first = next(iter(by_rank.values()))
    title = "State dict" if isinstance(first, Mapping) else clipped(type(first).__name__)
    plain = [name for name in _PLAIN if any(key[2] == name for key in held)]
    # Only a DTensor knows the size of its whole.
    subtitle = counted(len(held), "tensor") + f", {size_text(sum(whole.values()))} unsharded" * (not plain)
    notes = ["Each column gives the bytes on one rank."] * any(c and len(c[1]) > 1 for c in columns)
    notes += (f"{name}: {_PLAIN[name]}" for name in plain)
    if buffers := max(_buffer_bytes(own) for own in by_rank.values()):
        notes.append(f"Buffers take up to {size_text(buffers)} more on a rank.")
    table = Table(header, lines, range(3, len(header)), footer, wrapping=[2])
    return Page(title, subtitle, [table], notes, data)


def _survey(by_rank: dict[int, Any]) -> tuple[dict[_Key, dict[int, int]], dict[_Key, int]]:
    held: dict[_Key, dict[int, int]] = collections.defaultdict(dict)
    whole: dict[_Key, int] = {}
    described: dict[Any, _Key] = {}
    for rank, own in by_rank.items():
        for name, tensor in _tensors(own):
            if torch.nn.parameter.is_lazy(tensor):
                held[name, "not yet made", "local"][rank] = 0
                continue
            placements = getattr(tensor, "placements", None)
            mesh = tensor.device_mesh.mesh_dim_names if placements else None
            form = (name, tensor.shape, tensor.dtype, placements, mesh)
            if (key := described.get(form)) is None:
                plain = "flat shard" if reading.is_flattened(tensor) else "local"
                placement = reading.placements_text(tensor) if placements else plain
                key = described[form] = (name, shape_text(tensor.shape, tensor.dtype), placement)
                whole[key] = tensor.numel() * tensor.dtype.itemsize
            held[key][rank] = reading.bytes_of(tensor)
    return held, whole


def _tensors(own: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(own, Mapping):
        return ((str(name), item) for name, item in own.items() if isinstance(item, torch.Tensor))
    return own.named_parameters()


def _buffer_bytes(own: Any) -> int:
    return 0 if isinstance(own, Mapping) else sum(map(reading.bytes_of, own.buffers()))


def _merge_layers(rows: dict[_Key, list[int | None]]) -> dict[_Key, list[int | None]]:
    """`layers.0.w` and `layers.1.w` become `layers.*.w (2 alike)`, with their bytes added up."""
    alike = collections.defaultdict(list)
    for key in rows:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", key[0]), *key[1:]].append(key)
    return {
        keys[0] if len(keys) == 1 else (f"{name} ({len(keys)} alike)", shape, placement): [
            None if set(sizes) == {None} else sum(filter(None, sizes)) for sizes in zip(*map(rows.get, keys))
        ]
        for (name, shape, placement), keys in alike.items()
    }


def _columns(ranks: list[int], rows: list[list[int | None]]) -> list[tuple[int, list[int]] | None]:
    """A place in each row, and the ranks that it stands for. Many ranks that are alike share a column."""
    if len(ranks) <= _MOST_SINGLE_RANKS:
        return [(place, [rank]) for place, rank in enumerate(ranks)]
    alike: dict[Any, tuple[int, list[int]]] = {}
    for place, rank in enumerate(ranks):
        alike.setdefault(tuple(row[place] for row in rows), (place, []))[1].append(rank)
    return elided(list(alike.values()), _MOST_COLUMNS)


def _bar(size: int | None, full: int, rank: int) -> str | Bar:
    return "" if size is None else Bar(size_text(size), size / (full or 1), colour_of(rank))
