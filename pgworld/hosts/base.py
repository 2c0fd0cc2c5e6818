"""What a `World` needs from a host."""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from pgworld.errors import RunTimeoutError, UnsupportedError
from pgworld.faults import Fault
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.trace import Trace

_MOST_STACKS = 4

Sink = Callable[[int, str, str], None]
"""Is given a rank, "stdout" or "stderr", and text that the rank wrote there."""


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


def rank_to_show(error: BaseException, unwound: Collection[int]) -> int:
    """For an error that is no rank's own: the first that it names, among those that it stopped."""
    return next((rank for rank in getattr(error, "ranks", ()) if rank in unwound), min(unwound))


def timed_out(seconds: float | None, stacks: dict[int, str]) -> RunTimeoutError:
    merged = group_ranks(stacks.items())
    parts = [f"{format_ranks(ranks)}:\n{stack}" for ranks, stack in merged[:_MOST_STACKS]]
    if rest := [rank for ranks, _ in merged[_MOST_STACKS:] for rank in ranks]:
        parts.append(f"The error's `stacks` also has {format_ranks(rest)}.")
    headline = f"the run timed out: it took longer than timeout={seconds:g} s\n"
    return RunTimeoutError((headline + "".join(parts)).rstrip(), stacks)


class Host(abc.ABC):
    closing_sink: Sink | None = None
    """For what ranks write while the world closes."""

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
