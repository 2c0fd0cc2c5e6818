"""A trace as a matrix of the bytes that each rank sends to each other."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pgworld.pictures.blocks import Table
from pgworld.pictures.palette import INK
from pgworld.pictures.picture import Page, Picture, Plot
from pgworld.pictures.words import byte_unit, dropped_notes, size_text
from pgworld.rank_sets import format_ranks
from pgworld.trace import Trace

_MOST_CELLS, _MOST_LABELLED = 256, 12


def traffic(trace: Trace) -> Picture:
    between, senders = trace.bytes_between(), trace.ranks
    notes = dropped_notes(trace.dropped)
    if not between:
        return Page("Traffic: no bytes were sent", notes=notes, data={"bytes": between})
    if any(record.kind not in ("send", "recv", "gather", "scatter", "all_to_all") for record in trace):
        notes.append("Collectives go round a ring, except gather, scatter and all_to_all.")
    pairs, sizes = np.array(list(between)), np.array(list(between.values()), float)
    receivers = sorted({*senders, *pairs[:, 1].tolist()})
    if len(receivers) > len(senders):
        notes.append(f"Only the calls of {format_ranks(senders)} are in the trace.")
    rows, columns, matrix = _binned(pairs, sizes, senders, receivers, _MOST_LABELLED)
    cells = [[row, *(size_text(size) if size else "." for size in line)] for row, line in zip(rows, matrix)]
    labelled = len(receivers) <= _MOST_LABELLED
    if len(receivers) > _MOST_CELLS:
        notes.append("Each cell adds up a block of neighbouring ranks.")
    width = max(0.72 * len(receivers) + 1, 5.2) if labelled else 6.2
    return Plot(
        partial(_paint, labelled, *_binned(pairs, sizes, senders, receivers, _MOST_CELLS)),
        (width, 0.5 * len(senders) + 0.7 if labelled else min(0.5 * len(senders) + 1.5, 5)),
        "Traffic",
        f"{size_text(sizes.sum())} on the wire in all",
        [Table(["from \\ to", *columns], cells, range(1, len(columns) + 1))],
        notes,
        {"bytes": between},
    )


def _binned(
    pairs: Any, sizes: Any, senders: list[int], receivers: list[int], most: int
) -> tuple[Any, Any, Any]:
    def bins(ranks: list[int], of: Any) -> tuple[list[str], Any]:
        width = -(-len(ranks) // most)
        blocks = (ranks[start : start + width] for start in range(0, len(ranks), width))
        names = [f"{block[0]}-{block[-1]}" if len(block) > 1 else str(block[0]) for block in blocks]
        return names, np.searchsorted(ranks, of) // width

    (rows, row_of), (columns, column_of) = bins(senders, pairs[:, 0]), bins(receivers, pairs[:, 1])
    matrix = np.zeros((len(rows), len(columns)))
    np.add.at(matrix, (row_of, column_of), sizes)
    return rows, columns, matrix


def _paint(labelled: bool, rows: Sequence[str], columns: Sequence[str], matrix: Any, figure: Any) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    axes = figure.subplots()
    scale, unit = byte_unit(matrix.max())
    # The palest shade is well clear of no traffic at all.
    shades = ListedColormap(colormaps["Blues"](np.linspace(0.25, 0.95, 16))).with_extremes(bad="#F6F6F6")
    image = axes.imshow(
        np.ma.masked_equal(matrix / scale, 0), shades, vmin=0, aspect="auto", interpolation="nearest"
    )
    for axis, names, label in ((axes.xaxis, columns, "to rank"), (axes.yaxis, rows, "from rank")):
        ticks = range(0, len(names), 1 if len(names) <= 16 else -(-len(names) // 8))
        axis.set_ticks(ticks, [names[tick].partition("-")[0] for tick in ticks])
        axis.set_label_text(label)
    axes.xaxis.tick_top()
    axes.xaxis.set_label_position("top")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if not labelled:
        key = figure.colorbar(image, shrink=0.8)
        key.outline.set_visible(False)
        key.ax.set_title(unit)
        return
    axes.hlines(np.arange(len(rows)) + 0.5, -0.5, len(columns) - 0.5, "white", lw=2)
    axes.vlines(np.arange(len(columns)) + 0.5, -0.5, len(rows) - 0.5, "white", lw=2)
    for row, column in zip(*matrix.nonzero()):
        colour = "white" if matrix[row, column] > 0.55 * matrix.max() else INK
        axes.text(
            column, row, size_text(matrix[row, column]), ha="center", va="center", color=colour, size=8.5
        )
