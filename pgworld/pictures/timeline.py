"""A trace as a lane for each rank."""

import collections
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pgworld.errors import UsageError
from pgworld.pictures.blocks import Block, Table
from pgworld.pictures.calls import summary
from pgworld.pictures.palette import INK, colour_of
from pgworld.pictures.picture import Page, Picture, Plot
from pgworld.pictures.plotting import FAINT
from pgworld.pictures.words import GAP, dropped_notes, elided, time_text, time_unit
from pgworld.trace import Trace
from pgworld.trace.replay import Replay, Span, replay

_MOST_LANES, _MOST_RECORDS, _MOST_COMPARED = 32, 1500, 6
_BAR = 0.28
"""Half the height of a bar, where lanes are 1 apart."""
_MARKERS = {
    "all_reduce": "o",
    "all_gather": "^",
    "reduce_scatter": "v",
    "all_to_all": "X",
    "broadcast": "s",
    "reduce": "p",
    "gather": "<",
    "scatter": ">",
}


def timeline(traces: dict[str, Trace], trim: bool = True, smooth: bool = False) -> Picture:
    if len(traces) > _MOST_COMPARED:
        raise UsageError(f"at most {_MOST_COMPARED} timelines fit in one picture, not {len(traces)}")
    notes = dropped_notes(sum(trace.dropped for trace in traces.values()))
    if not any(traces.values()):
        return Page("Timeline: no calls", notes=notes)
    lanes = [_Lanes(name, trace, replay(trace, trim, smooth)) for name, trace in traces.items()]
    duration = max(one.played.duration for one in lanes) or 1e-6
    notes.append(
        "Replayed from each rank's own working time, as if ranks ran at once and messages took no time."
    )
    if smooth:
        notes.append("Smoothed: each stretch of work takes the median time of those like it.")
    if any(one.played.shortened for one in lanes):
        notes.append(
            "Hatched work looks like first-call warm-up and is shortened; trim=False shows it in full."
        )
    if not all(one.detailed for one in lanes):
        notes.append("Too much to draw call by call: zoom in with trace.last(), trace.where(...) or a slice.")
    idle = {one.name: one.idle for one in lanes}
    return Plot(
        partial(_paint, lanes, duration),
        (8.6, sum(one.height for one in lanes) + 0.75),
        "Timeline",
        summary(lanes[0].trace) if len(lanes) == 1 else "",
        [one.table(duration) for one in lanes],
        notes,
        {"idle": idle.get("", idle)},
    )


def _paint(lanes: Sequence["_Lanes"], duration: float, figure: Any) -> None:
    from matplotlib.ticker import FuncFormatter

    panels = figure.subplots(
        len(lanes), 1, sharex=True, squeeze=False, height_ratios=[o.height for o in lanes]
    )
    for one, (axes,) in zip(lanes, panels):
        one.paint(axes, duration, 256 // len(lanes))
    scale, unit = time_unit(duration)
    axes.set_xlim(-0.005 * duration, 1.01 * duration)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds / scale:g}"))
    axes.set_xlabel(f"time ({unit})")
    handles = {label: handle for one in lanes for label, handle in one.legend.items()}
    if handles:
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 3.2}
        axes.legend(handles.values(), handles, ncols=min(len(handles), 6), columnspacing=1.4, **place)


class _Lanes:
    def __init__(self, name: str, trace: Trace, played: Replay) -> None:
        self.name, self.trace, self.played, self.ranks = name, trace, played, trace.ranks
        self.idle = {rank: played.idle(rank) for rank in self.ranks}
        self.lane = {rank: lane for lane, rank in enumerate(self.ranks)}
        self.detailed = len(self.ranks) <= _MOST_LANES and len(trace) <= _MOST_RECORDS
        self.height = min(0.46 * len(self.ranks) + 0.2, 4.6) + 0.25 * bool(name)
        self.legend: dict[str, Any] = {}

    def shares(self, ranks: Sequence[int], duration: float, columns: int) -> Any:
        """For each rank and each of `columns` equal slots, the share of the slot that it worked."""
        edges = np.linspace(0, duration, columns + 1)
        rows = []
        for rank in ranks:
            spans = np.array(self.played.work[rank] or [(0.0, 0.0)])
            lengths = spans[:, 1] - spans[:, 0]
            worked = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()])
            rows.append(np.diff(np.interp(edges, spans.ravel(), worked.ravel())) / edges[1])
        return np.array(rows).reshape(-1, columns)

    def table(self, duration: float) -> Block:
        def row(rank: int) -> list[str]:
            lane = "".join(".+#"[round(2 * share)] for share in self.shares([rank], duration, 64)[0])
            return [f"rank {rank}", lane, f"{self.idle[rank]:.0%}"]

        counts = collections.Counter(record.op for record in self.trace)
        calls = ", ".join(f"{count:,} {op}" for op, count in counts.most_common())
        header = ["", f"{time_text(duration)}: # works, . waits", "idle"]
        rows = [[GAP] if rank is None else row(rank) for rank in elided(self.ranks, 16)]
        return Table(header, rows, [2], caption=f"{self.name}: {calls}" if self.name else calls)

    def paint(self, axes: Any, duration: float, most_bands: int) -> None:
        count = len(self.ranks)
        if self.detailed:
            self._paint_work(axes)
            self._paint_calls(axes)
        elif count:
            self._paint_summary(axes, duration, most_bands)
        ticks = range(0, count, 1 if count <= _MOST_LANES else -(-count // 16))
        axes.set_ylim(max(count, 1) - 0.5, -0.5)
        axes.set_yticks(ticks, [f"rank {self.ranks[lane]}" for lane in ticks])
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.set_title(self.name, loc="left", weight="bold")
        for lane in ticks:
            text = f"{self.idle[self.ranks[lane]]:.0%} idle"
            axes.text(1.01, lane, text, transform=axes.get_yaxis_transform(), va="center", color=FAINT)

    def _paint_work(self, axes: Any) -> None:
        from matplotlib.collections import PolyCollection
        from matplotlib.patches import Patch

        def bars(spans: dict[int, list[Span]], **style: Any) -> None:
            placed = [(rank, self.lane[rank], span) for rank in self.ranks for span in spans.get(rank, ())]
            corners = [
                [(start, y - _BAR), (end, y - _BAR), (end, y + _BAR), (start, y + _BAR)]
                for _, y, (start, end) in placed
            ]
            colours = [colour_of(rank) for rank, _, _ in placed]
            axes.add_collection(PolyCollection(corners, **{"facecolors": colours, **style}))

        idle = axes.hlines(range(len(self.ranks)), 0, self.played.duration, "#999999", ":", lw=1, zorder=0)
        bars(self.played.work, edgecolors="white", linewidths=0.6 if len(self.trace) < 400 else 0)
        self.legend = {"works": Patch(color=colour_of(self.ranks[0] if self.ranks else 0)), "idle": idle}
        for rank, spans in self.played.shortened.items():
            for (start, end), really in zip(spans, self.played.really[rank]):
                if end - start > 0.07 * self.played.duration:
                    style = {
                        "ha": "center",
                        "va": "center",
                        "size": 8,
                        "bbox": {"fc": "white", "lw": 0, "pad": 1},
                    }
                    axes.text((start + end) / 2, self.lane[rank], time_text(really), **style)
        if self.played.shortened:
            bars(self.played.shortened, edgecolors="white", linewidths=0, hatch="////")
            self.legend["shortened"] = Patch(facecolor="#999999", edgecolor="white", hatch="////")

    def _paint_calls(self, axes: Any) -> None:
        from matplotlib.lines import Line2D

        played, records = self.played, self.trace.records
        arrows, joins = [], []
        marks: dict[str, list[tuple[float, int]]] = collections.defaultdict(list)
        # An arrow ends where the receiver takes the message in, which may be long after it was sent.
        for parts in played.matched:
            first, lanes = records[parts[0]], [self.lane[records[index].rank] for index in parts]
            if first.op == "send" and len(parts) == 2:
                edge = _BAR * np.sign(lanes[1] - lanes[0])
                start, end = played.issued[parts[0]], max(played.completed[parts[1]], played.taken[parts[1]])
                arrows.append((start, lanes[0] + edge, end - start, lanes[1] - lanes[0] - 2 * edge))
            else:
                marks[first.kind] += ((played.completed[parts[0]], lane) for lane in lanes)
                joins.append((played.completed[parts[0]], min(lanes), max(lanes)))
        crowded = len(records) > 40 * len(self.ranks) or len(self.ranks) > 12
        if arrows:
            shape = {
                "width": 0.0011 if crowded else 0.0016,
                "headwidth": 5,
                "headlength": 6,
                "headaxislength": 5.5,
            }
            axes.quiver(*zip(*arrows), angles="xy", scale_units="xy", scale=1, color=INK, zorder=3, **shape)
            self.legend["send"] = Line2D([], [], color=INK, marker=9, markevery=[1], lw=1, markersize=5)
        if joins:
            axes.vlines(*zip(*joins), color=FAINT, lw=0.5 if crowded else 0.8, zorder=2)
        for kind, points in marks.items():
            face = "white" if kind in ("all_gather", "broadcast", "gather", "recv") else INK
            style = {
                "marker": _MARKERS.get(kind, "D"),
                "ms": 3.5 if crowded else 6,
                "mew": 0.8,
                "clip_on": False,
            }
            (self.legend[kind],) = axes.plot(*zip(*points), ls="", mec=INK, mfc=face, zorder=4, **style)

    def _paint_summary(self, axes: Any, duration: float, most_bands: int) -> None:
        from matplotlib.patches import Patch

        shares = self.shares(self.ranks, duration, 300)
        rows = np.array([band.mean(axis=0) for band in np.array_split(shares, min(len(shares), most_bands))])
        extent = (0, duration, len(shares) - 0.5, -0.5)
        # A few shades keep the image small.
        shown = axes.imshow(
            np.round(rows * 8) / 8,
            "Blues",
            aspect="auto",
            extent=extent,
            vmin=0,
            vmax=1.25,
            interpolation="nearest",
        )
        if len(shares) <= _MOST_LANES:
            axes.hlines(np.arange(-0.5, len(shares)), 0, duration, "white", lw=min(40 / len(shares), 8))
        self.legend = {
            label: Patch(facecolor=shown.to_rgba(share), edgecolor="#999999")
            for label, share in (("works", 1.0), ("works half the time", 0.5), ("idle", 0.0))
        }
