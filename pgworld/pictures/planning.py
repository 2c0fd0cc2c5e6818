"""An estimate of communication time, as tables."""

from collections.abc import Callable, Mapping
from typing import Any

from pgworld.errors import UsageError
from pgworld.pictures.blocks import Bar, Table
from pgworld.pictures.palette import colour_of
from pgworld.pictures.picture import Page
from pgworld.pictures.words import GAP, clipped, dropped_notes, elided, size_text, time_text
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.trace import Trace
from pgworld.trace.estimate import ByGroup, Estimate

_MOST_ROWS = 16


def plan_trace(trace: Trace, latency: ByGroup | None = None, bandwidth: ByGroup | None = None) -> Page:
    if latency is None or bandwidth is None:
        raise UsageError(
            "an estimate needs a network, such as latency=5e-6 (seconds), bandwidth=50e9 (bytes/s)"
        )
    return plan(trace.estimate(latency=latency, bandwidth=bandwidth))


def plan(estimate: Estimate) -> Page:
    seconds, sent, received = estimate.seconds, estimate.bytes_sent, estimate.bytes_received
    data = {"seconds": seconds, "bytes_sent": sent, "bytes_received": received}
    notes = dropped_notes(estimate.dropped)
    if not seconds:
        return Page("Estimate: no calls", notes=notes, data=data)
    slowest = max(seconds, key=seconds.__getitem__)

    def bar(time: float, rank: int) -> Bar:
        return Bar(time_text(time), time / (seconds[slowest] or 1), colour_of(rank))

    costs = sorted(estimate.costs[slowest].items(), key=lambda item: -item[1].seconds)
    by_operation: list[Any] = [
        [
            *(kind, clipped(group), f"{size:,}", f"{cost.calls:,}", size_text(cost.sent)),
            *(time_text(cost.latency_seconds), time_text(cost.transfer_seconds), bar(cost.seconds, slowest)),
        ]
        for (kind, group, size), cost in costs[:_MOST_ROWS]
    ] + [[GAP]] * (len(costs) > _MOST_ROWS)
    alike = group_ranks(
        (rank, (sent[rank], received[rank], round(time, 12))) for rank, time in seconds.items()
    )
    by_rank: list[Any] = [
        [format_ranks(row[0]), *map(size_text, row[1][:2]), bar(row[1][2], row[0][0])] if row else [GAP]
        for row in elided(alike, _MOST_ROWS)
    ]
    header = ["operation", "group", "ranks", "calls", "sent", "latency", "transfer", "time"]
    blocks = [
        Table(
            ["", "sent", "received", "time"], by_rank, (1, 2, 3), caption="Bytes on the wire, for each rank"
        ),
        Table(header, by_operation, range(2, 8), caption=f"Where rank {slowest}'s time goes"),
    ]
    network = (
        f"{estimate.world_size:,} ranks, latency {_stated(estimate.latency, time_text)}, "
        f"bandwidth {_stated(estimate.bandwidth, lambda speed: f'{speed / 1e9:.4g} GB/s')}"
    )
    notes.append(
        "An estimate from ring formulas, not a measurement. It assumes no overlap and no congestion."
    )
    return Page(
        f"Estimate: about {time_text(seconds[slowest])} of communication", network, blocks, notes, data
    )


def _stated(given: ByGroup, text: Callable[[float], str]) -> str:
    if not isinstance(given, Mapping):
        return text(given)
    return clipped(" / ".join(f"{text(value)} ({group})" for group, value in given.items()), 300)
