"""What one rank's tensors took up, over a block of code."""

from dataclasses import dataclass, field
from typing import Any

from pgworld.errors import UsageError
from pgworld.trace.drawable import Drawable

PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS = "parameters", "gradients", "optimizer state", "activations"
BUFFERS, COMMUNICATION, TEMPORARY, OTHER = "buffers", "communication", "temporary", "other"
KINDS = (PARAMETERS, BUFFERS, OPTIMIZER, GRADIENTS, COMMUNICATION, OTHER, ACTIVATIONS, TEMPORARY)
"""Those that last longest come first, and are drawn lowest."""

TORCHS_KINDS = {
    **dict.fromkeys(("PARAM", "SHARDED_PARAM", "UNSHARDED_PARAM"), PARAMETERS),
    **dict.fromkeys(("GRAD", "SHARDED_GRAD", "UNSHARDED_GRAD"), GRADIENTS),
    **dict.fromkeys(("ALL_GATHER", "REDUCE_SCATTER"), COMMUNICATION),
    "OPT": OPTIMIZER,
    "ACT": ACTIVATIONS,
    "BUFFER": BUFFERS,
    "TEMP": TEMPORARY,
}


@dataclass(repr=False, eq=False)
class Memory(Drawable):
    """Bytes by kind. It is filled when its block ends, and holds no tensors."""

    rank: int = 0
    peak: dict[str, int] = field(default_factory=dict)
    """At the moment when the total was highest."""
    final: dict[str, int] = field(default_factory=dict)
    course: dict[str, list[int]] = field(default_factory=dict)
    operators: list[int] = field(default_factory=list)
    """For each point of the course, how many operators had run."""
    marks: list[tuple[int, str]] = field(default_factory=list)
    _tracker: Any = None

    @property
    def peak_bytes(self) -> int:
        return sum(self.peak.values())

    def __repr__(self) -> str:
        return "Memory (still being tracked)" if self._tracker else super().__repr__()

    def label(self, name: str, *tensors: Any) -> None:
        """Count these tensors, or lists or dicts of them, under `name` for all of their life."""
        self._open("label").label(str(name), tensors)

    def mark(self, name: str) -> None:
        """Name this moment on the chart."""
        self.marks.append((self._open("mark").operators, str(name)))

    def _open(self, method: str) -> Any:
        if self._tracker is None:
            raise UsageError(f"call memory.{method} inside the `with pgworld.track_memory(...)` block")
        return self._tracker

    @classmethod
    def of_tracker(cls, tracker: Any, rank: int) -> "Memory":
        """From torch's own MemTracker or FSDPMemTracker, which keeps no course."""
        memory = cls(rank)
        for sizes, moment in ((memory.peak, "peak"), (memory.final, "current")):
            for on_device in tracker.get_tracker_snapshot(moment).values():
                for kind, size in on_device.items():
                    if size and kind != "Total":
                        name = TORCHS_KINDS.get(kind.name, OTHER)
                        sizes[name] = sizes.get(name, 0) + size
        return memory
