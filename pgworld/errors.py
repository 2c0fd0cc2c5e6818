"""The errors that pgworld itself raises."""

import difflib
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


class Error(RuntimeError):
    """The base of pgworld's own errors."""


class UsageError(Error, ValueError):
    """pgworld was given input that it cannot act on."""

    @classmethod
    def unknown(cls, what: str, given: str, choices: Sequence[str]) -> "UsageError":
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(given, choices, 1))
        return cls(f"unknown {what} {given!r}; the {what}s are {', '.join(choices)}.{guess}")


class BackendUnavailableError(Error):
    """The backend exists, but this machine lacks what it needs."""


class UnsupportedError(Error, NotImplementedError):
    """The backend, the host or this torch release cannot do what was asked."""


class RunTimeoutError(Error, TimeoutError):
    """A run took longer than the world's `timeout`. `stacks` maps each unfinished rank to its stack."""

    def __init__(self, message: str, stacks: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.stacks = stacks or {}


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


class InjectedFault(Error):
    """Raised on the rank that a `pgworld.Fail` chose."""


@dataclass(frozen=True)
class CallReport:
    """What some ranks were doing when a fault was found: one row of the report."""

    ranks: tuple[int, ...]
    description: str
    op: str | None = None
    group: str | None = None
    sequence_number: int | None = None
    file: str | None = None
    line: int | None = None
    source: str = ""
    waits_for: tuple[int, ...] = ()


class CollectiveError(Error):
    """A fault in the program's communication.

    `calls` holds the rows of the report. `ranks`, `op`, `group` and `sequence_number` summarise them.
    """

    def __init__(self, message: str, calls: Sequence[CallReport] = (), **facts: Any) -> None:
        super().__init__(message)
        self.calls = tuple(calls)
        self.ranks = tuple(sorted({rank for call in calls for rank in call.ranks}))
        first = next((call for call in calls if call.op), CallReport((), ""))
        self.op, self.group, self.sequence_number = first.op, first.group, first.sequence_number
        vars(self).update(facts)


class MismatchError(CollectiveError):
    """Members of a group disagree about a call. `field` names what differs."""

    field: str


class DeadlockError(CollectiveError):
    """No rank can run. `waiting` maps each blocked rank to those it waits for; `finished` lists the rest."""

    waiting: dict[int, tuple[int, ...]]
    finished: tuple[int, ...]
    cycle: tuple[int, ...]


class RaceError(CollectiveError):
    """A buffer changed while its operation was in flight, or nothing ever completed the operation."""


class DivergenceError(CollectiveError):
    """Data that should be the same on every rank is not. `name` says which, `max_difference` by how much."""

    name: str
    max_difference: float | None


class PortabilityError(CollectiveError):
    """Under `strict=True`: the program works here, but would not on NCCL."""
