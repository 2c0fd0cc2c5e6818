"""Chooses what a test's ranks amount to, and words it."""

import inspect
import os
import sys
import traceback
import unittest
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType, TracebackType
from typing import Any

import pytest

from pgworld.errors import CollectiveError, RunTimeoutError
from pgworld.failures import (
    RanksNote,
    ScheduleNote,
    linked,
    notes_of,
    origin_at,
    summary,
    whereabouts,
    without_own_frames,
)
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.source import Origin
from pgworld.testing.collectives import describe
from pgworld.trace import Record

FAILURE = pytest.StashKey["Failure"]()
_LAST_CALLS = 5
_MOST_GROUPS = 8
_MOST_TRACEBACKS = 3
_ENDS_EVERYTHING, _REJECTS_EXAMPLE, _FAILS, _XFAILS, _SKIPS = range(5)


def _weight(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt | pytest.exit.Exception):
        return _ENDS_EVERYTHING
    if (errors := sys.modules.get("hypothesis.errors")) and isinstance(
        error, errors.UnsatisfiedAssumption | errors.StopTest
    ):
        return _REJECTS_EXAMPLE
    if isinstance(error, pytest.xfail.Exception):
        return _XFAILS
    return _SKIPS if isinstance(error, pytest.skip.Exception | unittest.SkipTest) else _FAILS


@dataclass
class Failure:
    """One failed run. A rank that fails outweighs one that xfails, and that outweighs one that skips."""

    error: BaseException
    by_rank: dict[int, BaseException]
    records: Sequence[Record]
    schedule: int | None
    in_teardown: bool
    later: "Failure | None" = None
    """What the teardown raised as well."""
    others: list[tuple[list[int], BaseException]] = field(init=False)

    def __post_init__(self) -> None:
        getattr(self.error, "__notes__", [])[:] = notes_of(self.error, without=(RanksNote, ScheduleNote))
        # The lowest rank's, so that the report does not depend on who happened to fail first.
        raised_by_rank = any(error is self.error for error in self.by_rank.values())
        self.error = min([*[self.error] * (not raised_by_rank), *self.by_rank.values()], key=_weight)
        self.by_rank = {rank: error for rank, error in self.by_rank.items() if _weight(error) == _FAILS}
        groups = group_ranks(self.by_rank.items(), _likeness)
        self.others = [(ranks, error) for ranks, error in groups if error is not self.error]
        self.ranks = next((ranks for ranks, error in groups if error is self.error), [])
        self._place = whereabouts(self.error)

    @property
    def is_real(self) -> bool:
        return _weight(self.error) == _FAILS

    @property
    def is_skip(self) -> bool:
        return _weight(self.error) > _FAILS

    def annotated(self, item: pytest.Function) -> BaseException:
        if not self.is_real:
            return self.error
        if not item.config.getoption("fulltrace", False) and not os.environ.get("PGWORLD_FULL_TRACEBACKS"):
            self.error.__traceback__ = linked(_shown_entries(self.error)) or _at_definition(item)
        where = f" on {format_ranks(self.ranks)}" if self.ranks else ""
        when = " during teardown" if self.in_teardown else ""
        notes = [f"raised{where}{when}"] if where or when else []
        notes += [f"{format_ranks(ranks)} raised {summary(e)}" for ranks, e in self.others[:_MOST_GROUPS]]
        if rest := [rank for ranks, _ in self.others[_MOST_GROUPS:] for rank in ranks]:
            notes.append(f"{format_ranks(rest)} failed too")
        if self.later:
            notes.append(f"then the teardown raised {summary(self.later.error)}")
        if self.schedule is not None:
            notes.append(f"repeat this interleaving with --world-schedule={self.schedule}")
        for note in notes:
            self.error.add_note(note)
        return self.error

    def sections(self, item: pytest.Item) -> list[tuple[str, str]]:
        """What goes beneath the first traceback."""
        sections = []
        if not getattr(self.error, "pytrace", True):  # pytest shows no notes then.
            sections.append(("Ranks", "\n".join(getattr(self.error, "__notes__", ()))))
        elsewhere = [(rank, e) for ranks, e in self.others for rank in ranks if whereabouts(e) != self._place]
        for ranks, error in group_ranks(elsewhere, whereabouts)[:_MOST_TRACEBACKS]:
            sections.append((f"Traceback of {format_ranks(ranks)}", _traceback(item, error)))
        if self.later:
            sections.append(("Traceback of the teardown", _traceback(item, self.later.error)))
        sections.append(("Last collectives", self._last_calls() if self.records else ""))
        return [(title, text) for title, text in sections if text]

    def _last_calls(self) -> str:
        calls: dict[int, deque[Record]] = defaultdict(lambda: deque(maxlen=_LAST_CALLS))
        for record in self.records:
            calls[record.rank].append(record)
        failing = self.by_rank.keys() or set(getattr(self.error, "ranks", ()))
        texts = (
            (
                rank,
                (rank in failing, "\n".join(f"  {describe(record)}" for record in calls[rank]) or "  none"),
            )
            for rank in sorted({*calls, *failing}, key=lambda rank: (rank not in failing, rank))
        )
        groups = group_ranks(texts)[:_MOST_GROUPS]
        return "\n".join(f"{format_ranks(ranks)}:\n{text}" for ranks, (_, text) in groups)


def _shown_entries(error: BaseException) -> list[TracebackType]:
    entries = without_own_frames(error)
    # Where in torch a rank was waiting is of no interest, in the report or in the debugger.
    if isinstance(error, CollectiveError | RunTimeoutError) and Origin.USER in map(origin_at, entries):
        while origin_at(entries[-1]) != Origin.USER:
            entries.pop()
    return entries


def _at_definition(item: pytest.Function) -> TracebackType | None:
    """A fault that was found after the ranks had finished has no frames, but pytest needs one to show."""
    if (code := getattr(inspect.unwrap(item.function), "__code__", None)) is None:
        return None
    place = {name: getattr(code, name) for name in ("co_filename", "co_firstlineno", "co_name")}
    frame = FunctionType((lambda: sys._getframe()).__code__.replace(**place), {"sys": sys})()
    return TracebackType(None, frame, -1, code.co_firstlineno)


def _likeness(error: BaseException) -> tuple[Any, ...]:
    return type(error).__name__, str(error), *getattr(error, "__notes__", ()), whereabouts(error)


def _traceback(item: pytest.Item, error: BaseException) -> str:
    if error.__traceback__ is None:
        return "".join(traceback.format_exception(error)).rstrip()
    return str(item._repr_failure_py(pytest.ExceptionInfo.from_exception(error), style="short"))


def add_to_report(item: pytest.Item, report: Any) -> None:
    if (failure := item.stash.get(FAILURE, None)) is None:
        return
    del item.stash[FAILURE]  # It holds the ranks' frames, and so their tensors.
    if report.failed and failure.is_real and hasattr(report.longrepr, "addsection"):
        for title, text in failure.sections(item):
            report.longrepr.addsection(title, text)
        if failure.schedule is not None:
            report.world_schedule = failure.schedule
