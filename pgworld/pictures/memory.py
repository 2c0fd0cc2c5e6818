"""Memory: each rank's peak and course, and several ways to train side by side."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pgworld.errors import UsageError
from pgworld.pictures.blocks import Table
from pgworld.pictures.palette import INK
from pgworld.pictures.picture import Plot
from pgworld.pictures.plotting import FAINT
from pgworld.pictures.words import byte_unit, clipped, elided, size_text
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.trace import memory as kinds
from pgworld.trace.memory import Memory

_MOST_COMPARED, _MOST_BARS, _MOST_LABELS, _MOST_MARKS = 8, 8, 8, 12
_COLOURS = {
    kinds.PARAMETERS: "#77AADD",
    kinds.BUFFERS: "#99DDFF",
    kinds.OPTIMIZER: "#EEDD88",
    kinds.GRADIENTS: "#EE8866",
    kinds.COMMUNICATION: "#AA4499",
    kinds.OTHER: "#888888",
    kinds.ACTIVATIONS: "#44BB99",
    kinds.TEMPORARY: "#DDDDDD",
}
_OWN_COLOURS, _OWN_HATCHES = ("#FFAABB", "#BBCC33", "#99DDFF", "#AAAA00"), ("//", "..", "\\\\", "xx", "--")
_Row = tuple[str, Memory]


def _picture(compared: dict[str, list[Memory]], peaks: bool, courses: bool) -> Plot:
    if len(compared) > _MOST_COMPARED:
        raise UsageError(f"at most {_MOST_COMPARED} memories fit in one picture, not {len(compared)}")
    if any(memory._tracker is not None for memories in compared.values() for memory in memories):
        raise UsageError("this memory is still being tracked; show it after its `with` block")
    bars: list[_Row] = []
    panels: list[_Row] = []
    notes = []
    for name, memories in compared.items():
        alike = group_ranks(
            ((memory.rank, memory) for memory in memories), lambda m: tuple(sorted(m.peak.items()))
        )
        rows = [(f"{name}, " * bool(name) + format_ranks(ranks), memory) for ranks, memory in alike]
        bars += _highest(rows, _MOST_BARS if len(compared) == 1 else _MOST_BARS // 2)
        panels += _highest(rows, _MOST_BARS if len(compared) == 1 else 1)
        if len(rows) > (_MOST_BARS if len(compared) == 1 else _MOST_BARS // 2):
            notes = ["Only the ranks with the highest peaks are shown."]
    panels = [row for row in panels if courses and row[1].course]
    if not panels:
        peaks = True
        notes += ["torch's trackers keep no course over time; pgworld.track_memory does."] * courses
    drawn = [memory.peak for _, memory in bars] + [memory.course for _, memory in panels]
    used = dict.fromkeys(kind for sizes in drawn for kind in sizes)
    own = [kind for kind in used if kind not in kinds.KINDS]
    if len(own) > _MOST_LABELS:
        raise UsageError(f"at most {_MOST_LABELS} labels of your own fit in one picture, not {len(own)}")
    order = [kind for kind in (*kinds.KINDS[:-2], *own, *kinds.KINDS[-2:]) if kind in used]
    at_peak = [kind for kind in order if any(kind in memory.peak for _, memory in bars)]
    table = Table(
        ["at the peak", *(clipped(kind, 40) for kind in at_peak), "total"],
        [
            [name, *(size_text(m.peak.get(k, 0)) for k in at_peak), size_text(m.peak_bytes)]
            for name, m in bars
        ],
        range(1, len(at_peak) + 2),
    )
    heights = [0.34 * len(bars) + 0.5] * peaks + [2.5] * -(-len(panels) // 4)
    data = {name: {memory.rank: memory.peak_bytes for memory in each} for name, each in compared.items()}
    paint = partial(_paint, bars * peaks, panels, order, heights)
    size = (8.6, sum(heights) + 0.5)
    return Plot(paint, size, "Memory on each rank", "", [table], notes, {"peak_bytes": data.get("", data)})


def _highest(rows: list[_Row], most: int) -> list[_Row]:
    kept = sorted(rows, key=lambda row: -row[1].peak_bytes)[:most]
    return [row for row in rows if row in kept]


def _styles(order: Sequence[str]) -> dict[str, dict[str, Any]]:
    styles = {kind: {"facecolor": _COLOURS.get(kind), "edgecolor": "white", "lw": 0} for kind in order}
    for place, kind in enumerate(kind for kind in order if kind not in _COLOURS):
        styles[kind] |= {"facecolor": _OWN_COLOURS[place % 4], "hatch": _OWN_HATCHES[place % 5]}
    return styles


def _paint(bars: list[_Row], panels: list[_Row], order: list[str], heights: list[float], figure: Any) -> None:
    from matplotlib.patches import Patch
    from matplotlib.transforms import blended_transform_factory

    styles = _styles(order)
    highest = max(memory.peak_bytes for _, memory in bars + panels) or 1
    names = [clipped(kind, 24) for kind in order]
    lines = 1 + sum(len(name) + 5 for name in names) // 120
    top, *strips = figure.add_gridspec(len(heights) + 1, 1, height_ratios=[0.2 * lines, *heights])
    key = figure.add_subplot(top)
    key.axis("off")
    handles = [Patch(**styles[kind]) for kind in order]
    if handles:
        spacing = {"columnspacing": 1.1, "handlelength": 1.1, "handletextpad": 0.4}
        legend = figure.legend(handles, names, loc="center", ncols=-(-len(names) // lines), **spacing)
        legend.set_bbox_to_anchor((0.5, 0.5), blended_transform_factory(figure.transFigure, key.transAxes))
        legend.set_in_layout(False)
    marked = any(memory.marks for _, memory in panels)  # Their names need room above the curve.
    if bars:
        _paint_peaks(figure.add_subplot(strips.pop(0)), bars, styles, highest)
    for start, strip in zip(range(0, len(panels), 4), strips):
        for place, (row, cell) in enumerate(zip(panels[start:], strip.subgridspec(1, min(len(panels), 4)))):
            _paint_course(figure.add_subplot(cell), row, styles, highest, not place, marked)


def _paint_peaks(axes: Any, bars: list[_Row], styles: dict[str, Any], highest: int) -> None:
    scale, unit = byte_unit(highest)
    ends = np.zeros(len(bars))
    for kind, style in styles.items():
        sizes = np.array([memory.peak.get(kind, 0) for _, memory in bars]) / scale
        axes.barh(range(len(bars)), sizes, 0.72, ends, **style | {"lw": 0.6})
        for row in np.flatnonzero(sizes > 0.09 * highest / scale).tolist():
            colour = "white" if kind == kinds.COMMUNICATION else INK
            text = size_text(sizes[row] * scale)
            axes.text(ends[row] + sizes[row] / 2, row, text, ha="center", va="center", size=8, color=colour)
        ends += sizes
    for row, (_, memory) in enumerate(bars):
        axes.text(ends[row], row, f"  {size_text(memory.peak_bytes)}", va="center", weight="bold")
    axes.set_yticks(range(len(bars)), [name for name, _ in bars])
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, 1.14 * highest / scale), ylim=(len(bars) - 0.5, -0.5), xlabel=f"at the peak ({unit})")


def _paint_course(
    axes: Any, row: _Row, styles: dict[str, Any], highest: int, first: bool, marked: bool
) -> None:
    (name, memory), (scale, unit) = row, byte_unit(highest)
    below = np.zeros(len(memory.operators))
    for kind, style in styles.items():
        if kind in memory.course:
            above = below + np.array(memory.course[kind]) / scale
            axes.fill_between(memory.operators, below, above, step="post", **style)
            below = above
    axes.plot(memory.operators[below.argmax()], below.max(), "v", color=INK, ms=4, clip_on=False)
    for mark in filter(None, elided(memory.marks, _MOST_MARKS)):
        axes.axvline(mark[0], color=FAINT, lw=0.7, ls=":")
        place = {"xycoords": axes.get_xaxis_transform(), "xytext": (2, 0), "textcoords": "offset points"}
        axes.annotate(clipped(mark[1], 20), (mark[0], 1), rotation=90, va="top", size=7.5, **place)
    axes.set(
        xlim=(0, max(memory.operators[-1], 1)),
        ylim=(0, (1.4 if marked else 1.06) * highest / scale),
        xlabel="operators run",
    )
    axes.set(title=name, ylabel=unit if first else "")
    axes.tick_params(labelleft=first)


VIEWS: dict[str, Any] = {
    "memory": lambda compared: _picture(compared, peaks=True, courses=True),
    "peak": lambda compared: _picture(compared, peaks=True, courses=False),
    "course": lambda compared: _picture(compared, peaks=False, courses=True),
}
