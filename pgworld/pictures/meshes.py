"""A DeviceMesh: where each rank is, and its groups."""

import itertools
from typing import Any

import numpy as np

from pgworld.pictures import reading
from pgworld.pictures.blocks import Block, Grid, Section, Tile
from pgworld.pictures.picture import Page
from pgworld.pictures.words import GAP, counted, elided
from pgworld.rank_sets import format_ranks

_MOST_PANELS, _MOST_MESHES, _MOST_IN_A_LINE = 4, 4, 8


def mesh(by_rank: dict[int, Any]) -> Page:
    distinct: dict[Any, Any] = {}
    for own in by_rank.values():
        ranks, names = reading.ranks_of(own), reading.dimension_names(own)
        distinct.setdefault((ranks.shape, ranks.tobytes(), *names), (ranks, names))
    groups: dict[str, list[list[int]]] = {}
    for ranks, names in distinct.values():
        for dim, name in enumerate(names):
            groups.setdefault(name, []).extend(
                np.moveaxis(ranks, dim, -1).reshape(-1, ranks.shape[dim]).tolist()
            )
    ranks, names = next(iter(distinct.values()))
    sizes = ", ".join(f"{name}={size}" for name, size in zip(names, ranks.shape))
    title = (
        f"DeviceMesh ({sizes})" if len(distinct) == 1 else f"{len(distinct)} meshes; the first is ({sizes})"
    )
    everyone = {rank for own, _ in distinct.values() for rank in own.ravel().tolist()}
    panels = [panel for one in list(distinct.values())[:_MOST_MESHES] for panel in _panels(*one)]
    blocks = [
        Section(panels[: 2 * _MOST_PANELS]),
        Section([_groups(*item) for item in list(groups.items())[:8]]),
    ]
    return Page(title, format_ranks(everyone), blocks, data={"groups": groups})


def _chip(rank: int | None) -> Tile:
    return Tile(GAP, style="gap") if rank is None else Tile("", [rank], [str(rank)], width=2)


def _panels(ranks: Any, names: list[str]) -> list[Block]:
    if ranks.ndim == 1:
        return []  # Its one group says it all.
    rows, columns = (elided(range(size), _MOST_IN_A_LINE) for size in ranks.shape[-2:])

    def panel(outer: tuple[int, ...]) -> Grid:
        cells = [
            (
                _at(names[-2], row),
                [_chip(None if None in (row, c) else int(ranks[*outer, row, c])) for c in columns],
            )
            for row in rows
        ]
        return Grid([_at(names[-1], column) for column in columns], cells, ", ".join(map(_at, names, outer)))

    outers = list(itertools.product(*map(range, ranks.shape[:-2])))
    return [
        Grid([], [("", [_chip(None)])]) if outer is None else panel(outer)
        for outer in elided(outers, _MOST_PANELS)
    ]


def _at(name: str, place: int | None) -> str:
    return GAP if place is None else f"{name}={place}"


def _groups(name: str, groups: list[list[int]]) -> Grid:
    rows: list[Any] = [
        (GAP, [[]])
        if at is None
        else (f"group {at}", [list(map(_chip, elided(groups[at], _MOST_IN_A_LINE)))])
        for at in elided(range(len(groups)), _MOST_IN_A_LINE)
    ]
    return Grid([], rows, f"{name}: {counted(len(groups), 'group')} of {len(groups[0]):,}")
