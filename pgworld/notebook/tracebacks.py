"""Shows what went wrong on the ranks, and lets `%debug` look into it."""

import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any

from IPython.core.error import UsageError

from pgworld.errors import CollectiveError, Error
from pgworld.failures import RanksNote, entries_of, linked, notes_of, origin_at, whereabouts
from pgworld.notebook.world import NotebookWorld
from pgworld.patching import Patches
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.source import Origin

_MOST_TRACEBACKS = 8
_MOST_MESSAGES = 8


class Tracebacks:
    """IPython would show the frames of the magic above the rank's, and only one rank's failure."""

    def __init__(self, shell: Any, patches: Patches) -> None:
        self._shell = shell
        self._error: BaseException | None = None
        self._entries: list[TracebackType] = []
        self._with_callers = True
        self._failures: dict[int, BaseException] = {}
        self._world: NotebookWorld | None = None
        self._rank: int | None = None
        patches.set(shell, "showtraceback", partial(self._show, shell.showtraceback))
        patches.set(shell.InteractiveTB, "debugger", partial(self._debug, shell.InteractiveTB.debugger))

    def expect(self, error: BaseException, world: NotebookWorld) -> None:
        """`error` has ended a run, and may be on its way to IPython."""
        entries = _ranks_entries(error)
        failed = any(failure is error for failure in world.failures.values())
        if entries or failed or isinstance(error, Error | SyntaxError | KeyboardInterrupt):
            self._error, self._world, self._rank = error, world, world.failed_rank
            self._entries, self._failures = entries, world.failures if failed else {}
            self._with_callers = True

    def leave_out_callers(self) -> None:
        """The call that a magic's cell is turned into is nothing that the user wrote."""
        self._with_callers = False

    def forget(self) -> None:
        self._error = self._world = None
        self._entries, self._failures = [], {}

    def _show(self, original: Callable[..., None], exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error, shown = self._error, (exc_tuple or sys.exc_info())[1] or getattr(sys, "last_value", None)
        if error is None or error is not shown or isinstance(error, UsageError):
            return original(exc_tuple, *args, **kwargs)
        known = {entry.tb_frame for entry in self._entries}
        callers = itertools.takewhile(lambda entry: entry.tb_frame not in known, entries_of(error))
        users = [entry for entry in callers if self._with_callers and origin_at(entry) == Origin.USER]
        error.__traceback__ = frames = linked(users + self._entries)
        text = self._describe_failures() if self._failures else self._describe(error)
        # What `%debug` and `%tb` go by.
        vars(sys).update(last_type=type(error), last_value=error, last_traceback=frames, last_exc=error)
        self._shell.InteractiveTB.tb = frames
        self._shell._showtraceback(type(error), error, text)
        self._shell.debugger()
        return None

    def _describe_failures(self) -> list[str]:
        text: list[str] = []
        distinct = group_ranks(self._failures.items(), _place)
        distinct.sort(key=lambda group: self._rank not in group[0])
        for ranks, _ in distinct[:_MOST_TRACEBACKS]:
            (alike, failure), *others = group_ranks(
                ((rank, self._failures[rank]) for rank in ranks), _message
            )
            notes = [f"raised on {format_ranks(alike)}"]
            notes += [
                f"{format_ranks(some)} raised {_message(other)}" for some, other in others[:_MOST_MESSAGES]
            ]
            notes += _rest(others[_MOST_MESSAGES:])
            text += self._describe(failure, notes)
        return text + _rest(distinct[_MOST_TRACEBACKS:])

    def _describe(self, error: BaseException, ranks: Sequence[str] = ()) -> list[str]:
        """`ranks` says whose error it is, in place of the world's notes on that."""
        # Older IPythons leave notes out, so they are taken off for the moment and added here.
        notes = vars(error).pop("__notes__", [])
        try:
            kind, frames = type(error), error.__traceback__
            if isinstance(error, BaseExceptionGroup):
                text = ["".join(traceback.format_exception(error))]
            elif isinstance(error, SyntaxError):
                text = self._shell.SyntaxTB.structured_traceback(kind, error, traceback.extract_tb(frames))
            else:
                text = self._shell.InteractiveTB.structured_traceback(kind, error, frames, tb_offset=0)
        finally:
            for note in notes:
                error.add_note(note)
        return [*text, *notes_of(error, without=RanksNote if ranks else ()), *ranks]

    def _debug(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A frame's globals are its rank's variables only while that rank runs, so debug there."""
        world, open_debugger = self._world, partial(original, *args, **kwargs)
        ours = self._entries and getattr(sys, "last_value", None) is self._error
        if not ours or world is None or world.closed or self._rank is None:
            open_debugger()
        elif world.on_threads:
            world.debug(self._rank, open_debugger)
        else:
            print(
                f"Rank {self._rank}'s frames stayed in its own process. Put `breakpoint()` before "
                f"the failing line and run it again, or look at its variables with `%%ranks {self._rank}`."
            )


def _ranks_entries(error: BaseException) -> list[TracebackType]:
    """Of an error that has not left the world yet, the traceback from where the rank's own code begins."""
    entries = list(itertools.dropwhile(lambda entry: origin_at(entry) != Origin.USER, entries_of(error)))
    if isinstance(error, CollectiveError | KeyboardInterrupt):
        # The fault lies in the user's call, and torch's frames beneath it would only bury the report.
        while entries and origin_at(entries[-1]) >= Origin.FRAMEWORK:
            entries.pop()
    return entries


def _place(error: BaseException) -> tuple[Any, ...]:
    return type(error), whereabouts(error)


def _message(error: BaseException) -> str:
    if isinstance(error, SyntaxError | BaseExceptionGroup):  # Their first line does not tell them apart.
        return repr(error)
    return traceback.format_exception_only(error)[0].rstrip()


def _rest(groups: list[tuple[list[int], BaseException]]) -> list[str]:
    ranks = [rank for some, _ in groups for rank in some]
    return [f"{format_ranks(ranks)} failed too; `world.failures` has each rank's exception"] if ranks else []
