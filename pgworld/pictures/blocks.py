"""What a page is made of. Each block has a text form here, and an HTML form in the template."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Tile:
    """A piece of data, coloured by the ranks that hold it or that it came from."""

    label: str
    ranks: Sequence[int] = ()
    values: Sequence[str] = ()
    details: Sequence[str] = ()
    style: Literal["solid", "summed", "hollow", "gap"] = "solid"
    width: float = 0
    """In ems, at least."""
    height: float = 0

    def lines(self) -> list[str]:
        return [line for line in (self.label, *self.details) if line] + list(self.values)


@dataclass
class Bar:
    """A table's cell that shows a share of the largest."""

    text: str
    share: float
    colour: str

    def __str__(self) -> str:
        return self.text


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Bar]]
    numeric: Sequence[int] = ()
    """The columns that are set to the right."""
    footer: Sequence[str | Bar] = ()
    caption: str = ""
    wrapping: Sequence[int] = ()
    """The columns that may take several lines, so that those after them stay in view."""

    def lines(self) -> list[str]:
        rows = [row for row in (self.header, *self.rows, self.footer) if row]
        return _columns([[[str(cell)] for cell in row] for row in rows], self.numeric, "  ")


@dataclass
class Grid:
    """Tiles in rows and columns. A cell is one tile that fills it, or a list of tiles in a line."""

    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Tile | Sequence[Tile]]]]
    caption: str = ""

    def lines(self) -> list[str]:
        rows = [[[""], *([name] for name in self.columns)]] if any(self.columns) else []
        for name, cells in self.rows:
            rows.append([[name], *(c.lines() if isinstance(c, Tile) else _in_line(c) for c in cells)])
        if not any(name for name, _ in self.rows):
            rows = [row[1:] for row in rows]
        return _columns(rows, (), " | ", ruled=True)


@dataclass
class Cards:
    """Tiles that flow like words."""

    tiles: Sequence[Tile]
    caption: str = ""

    def lines(self) -> list[str]:
        if not any(tile.values for tile in self.tiles):
            return ["  ".join(tile.lines()) for tile in self.tiles]
        widest = max(len(line) for tile in self.tiles for line in tile.lines())
        count = max(100 // (widest + 3), 1)
        rows = [
            [tile.lines() for tile in self.tiles[at : at + count]] for at in range(0, len(self.tiles), count)
        ]
        return _columns(rows, (), " | ", ruled=True)


@dataclass
class Log:
    entries: Sequence[tuple[Literal["", "hidden", "differs"], str]]
    caption: str = ""

    def lines(self) -> list[str]:
        return [{"": " ", "hidden": "*", "differs": ">"}[mark] + " " + line for mark, line in self.entries]


@dataclass
class Section:
    """Blocks that stand side by side where there is room."""

    blocks: Sequence["Block"] = field(default_factory=list)
    caption: str = ""

    def lines(self) -> list[str]:
        return lines_of(self.blocks)


Block = Table | Grid | Cards | Log | Section


def lines_of(blocks: Sequence[Block]) -> list[str]:
    parts = [[block.caption] * bool(block.caption) + block.lines() for block in blocks]
    return [line for part in parts if part for line in ["", *part]][1:]


def _in_line(tiles: Sequence[Tile]) -> list[str]:
    return _columns([[tile.lines() for tile in tiles]], (), "   ")


def _columns(rows: list[list[list[str]]], right: Sequence[int], gap: str, ruled: bool = False) -> list[str]:
    """Lay out cells that may each have several lines."""
    widths = [
        max((len(line) for cell in column for line in cell), default=0)
        for column in itertools.zip_longest(*rows, fillvalue=[""])
    ]
    lines: list[str] = []
    for row in rows:
        if ruled and lines:
            lines.append("-+-".join("-" * width for width in widths))
        for line in itertools.zip_longest(*row, fillvalue=""):
            cells = (
                text.rjust(width) if place in right else text.ljust(width)
                for place, (text, width) in enumerate(zip(line, widths))
            )
            lines.append(gap.join(cells).rstrip())
    return lines
