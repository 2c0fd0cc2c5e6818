"""What every entry point needs in order to show a rank's exception: its frames, notes and summary."""

import contextlib
from collections.abc import Iterable, Iterator
from types import TracebackType

from pgworld.source import Origin, origin_of


class RanksNote(str):
    """A world's note on which ranks raised. Entry points that word this themselves leave it out."""


class ScheduleNote(str):
    """A world's note on how to repeat an interleaving."""


def notes_of(error: BaseException, without: type | tuple[type, ...]) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if not isinstance(note, without)]


def summary(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def entries_of(error: BaseException) -> list[TracebackType]:
    """Outermost first."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def origin_at(entry: TracebackType) -> Origin:
    return origin_of(entry.tb_frame.f_code.co_filename)


def linked(entries: Iterable[TracebackType]) -> TracebackType | None:
    """A new traceback of just these entries."""
    first = None
    for entry in reversed(list(entries)):
        first = TracebackType(first, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return first


def without_own_frames(error: BaseException) -> list[TracebackType]:
    return [entry for entry in entries_of(error) if origin_at(entry) != Origin.PGWORLD]


def whereabouts(error: BaseException) -> tuple[tuple[str, int], ...]:
    """The same for ranks that failed at the same place."""
    return tuple((entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in without_own_frames(error))


@contextlib.contextmanager
def exiting_as_a_process() -> Iterator[None]:
    """`sys.exit()` and `sys.exit(0)` end the block, and are no failure."""
    try:
        yield
    except SystemExit as exit:
        if exit.code not in (0, None):
            raise
