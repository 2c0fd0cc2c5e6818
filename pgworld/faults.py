"""Faults to inject, for testing recovery code."""

from dataclasses import dataclass, field
from typing import Any

from pgworld.errors import UsageError
from pgworld.operations import read_operation


@dataclass(frozen=True)
class Fault:
    """Strikes once, at `rank`'s call number `at`, counting from 1. With `op`, only such calls count."""

    rank: int
    at: int = 1
    op: Any = None

    def __post_init__(self) -> None:
        if type(self.at) is not int or self.at < 1:
            raise UsageError(f"`at` counts a rank's calls from 1, so it cannot be {self.at!r}")
        if self.op is not None:
            object.__setattr__(self, "op", read_operation(self.op))


@dataclass(frozen=True)
class Fail(Fault):
    """The rank is lost for the rest of the run.

    It raises `InjectedFault`, which becomes its result. Its peers' calls raise `dist.DistBackendError`.
    """


@dataclass(frozen=True)
class Delay(Fault):
    """The rank sleeps before the call."""

    seconds: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.seconds, int | float) or not self.seconds >= 0:
            raise UsageError(f"a delay takes a number of seconds, not {self.seconds!r}")
