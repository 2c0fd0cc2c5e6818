"""A sequence of records, and the ways to look at it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgworld.errors import UsageError
from pgworld.operations import read_operation
from pgworld.rank_sets import Ranks, read_ranks
from pgworld.trace import chrome, estimate, wire
from pgworld.trace.drawable import Drawable
from pgworld.trace.extras import require
from pgworld.trace.records import Record
from pgworld.trace.replay import replay

if TYPE_CHECKING:
    from pgworld.pictures import Picture

COLUMNS = (
    *("rank", "op", "group", "sequence_number", "shape", "dtype", "bytes", "source"),
    *("reduce_op", "root", "peer", "tag", "run", "file", "line"),
)


class Trace(Drawable, Sequence[Record]):
    """`dropped` counts the older records that no longer fit. `runs` is the number of the world's last run.

    `worked` says, by run and rank, how long the rank had worked at the end. `real` is false if no data moved.
    """

    def __init__(
        self,
        records: Iterable[Record],
        world_size: int,
        dropped: int = 0,
        runs: int = 0,
        *,
        worked: Mapping[tuple[int, int], float] | None = None,
        real: bool = True,
    ) -> None:
        self.records, self.world_size, self.dropped, self.runs = list(records), world_size, dropped, runs
        self.worked, self.real = dict(worked or {}), real

    @classmethod
    def merge(cls, traces: Sequence["Trace"]) -> "Trace":
        """One trace from those that single ranks made of the same block."""
        return cls(
            sorted((record for trace in traces for record in trace), key=lambda r: (r.run, r.issued_at)),
            max(trace.world_size for trace in traces),
            sum(trace.dropped for trace in traces),
            max(trace.runs for trace in traces),
            worked={key: seconds for trace in traces for key, seconds in trace.worked.items()},
            real=all(trace.real for trace in traces),
        )

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.records[index]
        start, stop, _ = index.indices(len(self))
        part = self._part(self.records[index], self.dropped if start == 0 else 0)
        if stop < len(self):
            part.worked = {}
        return part

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    @property
    def ranks(self) -> list[int]:
        """Those that made a call."""
        return sorted({record.rank for record in self.records})

    # Choosing records.

    def last(self) -> "Trace":
        """The calls of the last run: a `%%ranks` cell, `world.run` or `world.exec`."""
        return self.where(run=self.runs)

    def where(
        self,
        *,
        rank: Ranks | None = None,
        op: Any = None,
        group: str | None = None,
        run: int | range | None = None,
    ) -> "Trace":
        """The records that fit. `op="all_gather"` also finds `all_gather_into_tensor`."""
        records, dropped = self.records, self.dropped
        if run is not None:
            runs = run if isinstance(run, range) else [run]
            if records and min(runs, default=self.runs + 1) > records[0].run:
                dropped = 0  # They were all from earlier runs.
            records = [record for record in records if record.run in runs]
        if rank is not None:
            ranks = set(read_ranks(rank, self.world_size))
            records = [record for record in records if record.rank in ranks]
        if op is not None:
            name = read_operation(op)
            records = [record for record in records if name in (record.op, record.kind)]
        if group is not None:
            records = [r for r in records if r.group in (str(group), f"mesh_{group}")]
        return self._part(records, dropped)

    def _part(self, records: Iterable[Record], dropped: int) -> "Trace":
        return Trace(records, self.world_size, dropped, self.runs, worked=self.worked, real=self.real)

    # Numbers.

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each record."""
        return [{name: getattr(record, name) for name in COLUMNS} for record in self.records]

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each record."""
        frame = require("pandas", "to_dataframe").DataFrame(self.rows(), columns=COLUMNS)
        frame = frame.astype(dict.fromkeys(("root", "peer", "line"), "Int64"))
        frame.attrs["dropped"] = self.dropped
        return frame

    def bytes_between(self) -> dict[tuple[int, int], int]:
        """The bytes on the wire, by sender and receiver."""
        return wire.bytes_between(self.records)

    def idle(self, trim: bool = True, smooth: bool = False) -> dict[int, float]:
        """The share of the timeline in which each rank does no work."""
        played = replay(self, trim, smooth)
        return {rank: played.idle(rank) for rank in self.ranks}

    def estimate(self, *, latency: estimate.ByGroup, bandwidth: estimate.ByGroup) -> estimate.Estimate:
        """`latency` is in seconds and `bandwidth` in bytes a second. Either may be a dict by group name."""
        return estimate.estimate(self, latency, bandwidth)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome's trace format, for Perfetto."""
        target = Path(path).expanduser()
        if target.suffix.lower() in (".png", ".svg", ".pdf", ".html", ".csv"):
            raise UsageError(
                f"a trace is saved as JSON, not {target.suffix}. Otherwise use trace.timeline().save(), "
                "trace.table().save() or trace.to_dataframe()."
            )
        target.write_text(json.dumps(chrome.to_chrome(self)), encoding="utf-8")

    # Pictures.

    def table(self) -> "Picture":
        """A row for each call, or for each source line if there are many."""
        return self._view("table")

    def timeline(self, trim: bool = True, smooth: bool = False) -> "Picture":
        """A lane for each rank. `trim` drops shared set-up and shortens warm-up; `smooth` hides noise."""
        return self._view("timeline", trim=trim, smooth=smooth)

    def traffic(self) -> "Picture":
        """The bytes that each rank sends to each other."""
        return self._view("traffic")

    def collective(self, which: int | str = -1) -> "Picture":
        """Each rank's data before and after a collective: by its index, or the last of an operation."""
        return self._view("collective", which=which)

    _picture = table

    def _view(self, view: str, **options: Any) -> "Picture":
        from pgworld.pictures import draw

        return draw(self, view, **options)
