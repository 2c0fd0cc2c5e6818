"""Estimates what a trace's calls would cost on a network."""

import collections
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pgworld.errors import UsageError
from pgworld.trace.drawable import Drawable
from pgworld.trace.wire import loads

if TYPE_CHECKING:
    from pgworld.trace.trace import Trace

ByGroup = float | Mapping[str, float]


@dataclass
class Cost:
    """What one rank spends on the calls of one operation in groups of one name and size."""

    calls: int = 0
    sent: float = 0
    received: float = 0
    latency_seconds: float = 0.0
    transfer_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.latency_seconds + self.transfer_seconds


@dataclass(frozen=True, repr=False)
class Estimate(Drawable):
    """From formulas, not from a measurement. Its dicts are by rank, and hold the ranks that made calls."""

    latency: ByGroup
    bandwidth: ByGroup
    costs: dict[int, dict[tuple[str, str, int], Cost]]
    """For each rank, by operation, group name and group size."""
    world_size: int
    dropped: int

    @property
    def bytes_sent(self) -> dict[int, int]:
        return {rank: round(total) for rank, total in self._totals("sent").items()}

    @property
    def bytes_received(self) -> dict[int, int]:
        return {rank: round(total) for rank, total in self._totals("received").items()}

    @property
    def seconds(self) -> dict[int, float]:
        return self._totals("seconds")

    def _totals(self, name: str) -> dict[int, float]:
        return {rank: sum(getattr(cost, name) for cost in own.values()) for rank, own in self.costs.items()}


def estimate(trace: "Trace", latency: ByGroup, bandwidth: ByGroup) -> Estimate:
    groups = sorted({record.group for record in trace})
    delays = _by_group(latency, groups, "latency", "seconds, such as 5e-6", least=0)
    speeds = _by_group(bandwidth, groups, "bandwidth", "bytes a second, such as 50e9", least=math.ulp(0))
    costs: dict[int, Any] = {rank: collections.defaultdict(Cost) for rank in trace.ranks}
    for record, times, load in loads(trace.records):
        cost, sent = costs[record.rank][record.kind, record.group, len(record.members)], load.sent
        cost.calls += times
        cost.sent += times * sent
        cost.received += times * load.received
        cost.latency_seconds += times * load.steps * delays[record.group]
        cost.transfer_seconds += times * max(sent, load.received) / speeds[record.group]
    costs = {rank: dict(own) for rank, own in costs.items()}
    return Estimate(latency, bandwidth, costs, trace.world_size, trace.dropped)


def _by_group(
    given: ByGroup, groups: Sequence[str], name: str, unit: str, least: float
) -> Mapping[str, float]:
    for value in given.values() if isinstance(given, Mapping) else [given]:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= least:
            raise UsageError(f"{name} must be a positive number of {unit}, not {value!r}")
    if not isinstance(given, Mapping):
        return dict.fromkeys(groups, given)
    if missing := [group for group in groups if group not in given]:
        raise UsageError(f"{name} has no entry for group {missing[0]!r}; the trace's groups are {groups}")
    return given
