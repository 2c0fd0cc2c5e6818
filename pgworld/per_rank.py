"""A value for each rank."""

import html
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from pgworld.rank_sets import format_ranks
from pgworld.reprs import drawn_together, rich_html, safe_repr, same_data

T = TypeVar("T")
NOT_REAL = "(fake backend: shapes are right, but communicated values are not real)"
_MOST_ROWS = 16
_MOST_SHORT_ROWS = 64
_SHORT = 16
_MOST_CHARACTERS = 20_000
_MOST_COMPARISONS = 8

# Inline, because front ends drop or leak style sheets. No colour is named, so that any theme's own show.
_ROW = "display:flex;flex-wrap:wrap;gap:6px;margin:4px 0"
_CARD = (
    "min-width:5em;max-width:100%;box-sizing:border-box;overflow-x:auto;padding:3px 8px 5px;"
    "border:1px solid rgba(128,128,128,0.35);border-radius:4px"
)
_LABEL = "font-size:0.85em;font-weight:600;opacity:0.7;white-space:nowrap"
_TEXT = (
    "font-family:Menlo,Consolas,monospace;"
    "margin:0;padding:0;background:none;font-size:13px;white-space:pre-wrap;overflow-wrap:anywhere"
)


class _Row(NamedTuple):
    ranks: list[int]
    text: str
    rich: str | None
    value: Any


class PerRank(list[T]):
    """A list in rank order. `ranks` says whose each item is, which matters when only some ranks ran."""

    def __init__(
        self, values: Iterable[T] = (), ranks: Sequence[int] | None = None, real: bool = True
    ) -> None:
        super().__init__(values)
        self.ranks = tuple(range(len(self)) if ranks is None else ranks)
        self.real = real
        """False under the fake backend, which moves no data."""

    def _rows(self, draw: Callable[[Any], str | None] = lambda value: None) -> tuple[list[_Row], str]:
        """One row for each set of ranks that are alike, and a line about those that there is no room for."""
        rows: list[_Row] = []
        looks: dict[str, list[_Row]] = {}
        for rank, value in zip(self.ranks if len(self.ranks) == len(self) else range(len(self)), self):
            text, rich = safe_repr(value), draw(value)
            alike = looks.setdefault(rich or text, [])
            row = next((row for row in alike[:_MOST_COMPARISONS] if same_data(row.value, value)), None)
            if row is None:
                rows.append(row := _Row([], _abridge(text), rich, value))
                alike.append(row)
            row.ranks.append(rank)
        short = all(len(row.text) <= _SHORT and "\n" not in row.text and not row.rich for row in rows)
        room = _MOST_SHORT_ROWS if short else _MOST_ROWS
        rest = [rank for row in rows[room:] for rank in row.ranks]
        return rows[:room], f"... and {format_ranks(rest)}; index this list to see one" if rest else ""

    def __repr__(self) -> str:
        rows, rest = self._rows()
        labels = [f"{format_ranks(row.ranks)}: " for row in rows]
        width = max(map(len, labels), default=0)
        lines = [
            label.ljust(width) + row.text.replace("\n", "\n" + " " * width)
            for label, row in zip(labels, rows)
        ]
        return "\n".join([*_in_columns(lines), *self._remarks(rest)]) or "PerRank([])"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str | None:
        if drawn_together(self):
            from pgworld.pictures import draw  # This imports torch and jinja2.

            return draw(self).html
        rows, rest = self._rows(rich_html)
        cards = "".join(
            f'<div style="{_CARD}"><div style="{_LABEL}">{format_ranks(row.ranks)}</div>'
            + (row.rich or f'<pre style="{_TEXT}">{html.escape(row.text)}</pre>')
            + "</div>"
            for row in rows
        )
        remarks = "".join(f'<div style="opacity:0.7">{remark}</div>' for remark in self._remarks(rest))
        return f'<div class="pgworld-per-rank" style="{_ROW}">{cards}</div>{remarks}' if rows else None

    def _remarks(self, rest: str) -> list[str]:
        return [rest] * bool(rest) + [NOT_REAL] * (not self.real)


def _abridge(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:half]} ... ({len(text) - 2 * half:,} more characters) ... {text[-half:]}"


def _in_columns(lines: list[str]) -> list[str]:
    """More lines than `_MOST_ROWS` are all short, and go side by side to take no more height than that."""
    columns = -(-len(lines) // _MOST_ROWS)
    if columns < 2:
        return lines
    width = max(map(len, lines)) + 3
    return [
        "".join(line.ljust(width) for line in lines[i : i + columns]).rstrip()
        for i in range(0, len(lines), columns)
    ]
