"""A value for each rank."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pgworld.rank_sets import format_ranks, group_ranks

T = TypeVar("T")
_MOST_ROWS = 16
NOT_REAL = "(fake backend: shapes are right, but communicated values are not real)"


def safe_repr(value: Any) -> str:
    """`repr`, except that a DTensor shows its own shard, where its `repr` could start a collective."""
    if hasattr(type(value), "to_local") and hasattr(value, "placements"):
        return f"DTensor(local={value._local_tensor!r}, placements={value.placements}, shape={tuple(value.shape)})"
    return repr(value)


class PerRank(list[T]):
    """A list in rank order. `ranks` says whose each item is, which matters when only some ranks ran."""

    def __init__(
        self, values: Iterable[T] = (), ranks: Sequence[int] | None = None, real: bool = True
    ) -> None:
        super().__init__(values)
        self.ranks = tuple(range(len(self)) if ranks is None else ranks)
        self.real = real
        """False under the fake backend, which moves no data."""

    def _rows(self) -> list[tuple[str, str]]:
        ranks = self.ranks if len(self.ranks) == len(self) else range(len(self))
        merged = group_ranks(zip(ranks, map(safe_repr, self)))
        rows = [(format_ranks(alike), text) for alike, text in merged[:_MOST_ROWS]]
        if rest := [rank for alike, _ in merged[_MOST_ROWS:] for rank in alike]:
            rows.append((format_ranks(rest), "..."))
        return rows

    def __repr__(self) -> str:
        rows = self._rows()
        width = max((len(label) for label, _ in rows), default=0) + 2
        lines = [
            f"{label}:".ljust(width) + textwrap.indent(text, " " * width)[width:] for label, text in rows
        ]
        return "\n".join(lines + [NOT_REAL] * (not self.real)) or "PerRank([])"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        cells = "".join(
            f"<div><b>{label}</b><pre style='margin:0'>{html.escape(text)}</pre></div>"
            for label, text in self._rows()
        )
        return (
            f"<div style='display:flex;flex-wrap:wrap;gap:.5em 2em'>{cells}</div>"
            + f"<i>{NOT_REAL}</i>" * (not self.real)
        )
