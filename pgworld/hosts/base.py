"""What a `World` needs from a host."""

import abc
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from pgworld.errors import Error, RunTimeoutError, UnsupportedError
from pgworld.faults import Fault
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.trace import Trace

_MOST_STACKS = 4

Sink = Callable[[int, str, str], None]
"""Is given a rank, "stdout" or "stderr", and text that the rank wrote there."""


class RankExitError(Error):
    """A rank's process ended. `exit_code` is negative for a signal, and None if it is not known."""

    rank: int
    exit_code: int | None

    @classmethod
    def of(cls, rank: int, exit_code: int | None) -> "RankExitError":
        if exit_code is None:
            how = "has gone"
        elif exit_code < 0:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by {names.get(-exit_code, 'a signal')} (signal {-exit_code})"
        else:
            how = f"exited with code {exit_code}"
        error = cls(f"the process of rank {rank} {how}; its variables are lost")
        error.rank, error.exit_code = rank, exit_code
        return error


@dataclass(frozen=True)
class Job:
    """What each of `ranks` does in one run: evaluate `code` in its namespace, or else call `function`."""

    ranks: Sequence[int]
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    code: Sequence[CodeType] = ()
    """Run in order. The value of the last is the result."""
    sink: Sink | None = None


@dataclass
class Outcome:
    results: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, BaseException] = field(default_factory=dict)
    """What ranks raised themselves, in the order that they did."""
    error: BaseException | None = None
    """What ended the run: the first of `failures`, or a fault, timeout or interrupt."""
    shown_rank: int | None = None
    """If `error` is no rank's own: the rank whose traceback it was given."""


def timed_out(seconds: float | None, stacks: dict[int, str]) -> RunTimeoutError:
    merged = group_ranks(stacks.items())
    parts = [f"{format_ranks(ranks)}:\n{stack}" for ranks, stack in merged[:_MOST_STACKS]]
    if rest := [rank for ranks, _ in merged[_MOST_STACKS:] for rank in ranks]:
        parts.append(f"The error's `stacks` also has {format_ranks(rest)}.")
    headline = f"the run timed out: it took longer than timeout={seconds:g} s\n"
    return RunTimeoutError((headline + "".join(parts)).rstrip(), stacks)


class Host(abc.ABC):
    @abc.abstractmethod
    def run(self, job: Job) -> Outcome: ...

    @abc.abstractmethod
    def get(self, name: str) -> dict[int, Any]:
        """The variable's value on each rank that has it."""

    @abc.abstractmethod
    def assign(self, name: str, values: dict[int, Any]) -> None:
        """Give each of these ranks its own copy of its value."""

    @abc.abstractmethod
    def delete(self, name: str) -> None: ...

    @abc.abstractmethod
    def names(self) -> set[str]:
        """The variables that any rank has set."""

    @abc.abstractmethod
    def trace(self) -> Trace: ...

    def inject(self, faults: Sequence[Fault]) -> None:
        raise UnsupportedError("faults can be injected only with host='threads'")

    @abc.abstractmethod
    def close(self) -> None: ...
