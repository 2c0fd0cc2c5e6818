"""A sequence of records."""

from collections.abc import Sequence
from typing import Any

from pgworld.trace.records import Record


class Trace(Sequence[Record]):
    """`dropped` counts the older records that no longer fit. `runs` is the number of the world's last run."""

    def __init__(self, records: Sequence[Record], world_size: int, dropped: int = 0, runs: int = 0) -> None:
        self.records, self.world_size, self.dropped, self.runs = list(records), world_size, dropped, runs

    def __getitem__(self, index: Any) -> Any:
        return self.records[index]

    def __len__(self) -> int:
        return len(self.records)
