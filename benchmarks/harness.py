"""What every suite shares: a row of results, how it is printed, and how something is timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Row:
    """Seconds for one piece of work. `target` is the least that `ratio` should be."""

    work: str
    ranks: int
    pgworld: float
    peers: dict[str, float]
    target: float | None = None
    context: dict[str, float] = field(default_factory=dict)
    """Times that are shown but are no peer's, such as the floor."""

    @property
    def ratio(self) -> float:
        """The fastest peer's time over pgworld's."""
        return min(self.peers.values()) / self.pgworld


def median_seconds(action: Callable[[], object], repeats: int = 5, warm_up: int = 1) -> float:
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def markdown(rows: list[Row]) -> str:
    """Times are in milliseconds."""
    others = list(dict.fromkeys(name for row in rows for name in row.peers))
    others += dict.fromkeys(name for row in rows for name in row.context)
    lines = [["Work", "Ranks", "pgworld", *others, "Ratio", "Target"], ["---", *["---:"] * (len(others) + 4)]]
    for row in rows:
        times = [row.pgworld, *((row.peers | row.context).get(name) for name in others)]
        target = (
            "" if row.target is None else f"{row.target:g}x" + (", missed" if row.ratio < row.target else "")
        )
        ratio = f"{row.ratio:,.0f}x" if row.ratio >= 100 else f"{row.ratio:.2f}x"
        lines.append([row.work, str(row.ranks), *map(_milliseconds, times), ratio, target])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
