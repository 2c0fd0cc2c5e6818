"""Turns what one rank writes to one stream into whole lines, as a terminal would."""

import itertools
import re
from dataclasses import dataclass

_CONTROLS = re.compile(r"(\r*\n|\r|\x1b\[1?A|\x1b\[[012]?K)")
_SETTLE_SECONDS = 0.2
_UNFINISHED_SECONDS = 3.0
Blocks = list[list[str]]
"""Lines, in the groups that are merged with other ranks' as a whole or not at all."""


@dataclass
class _Row:
    touched: float
    text: str = ""
    redrawn: bool = False
    """The rank has gone back to the start of this row, as a progress bar does."""


class Lines:
    """Rows stay here for as long as the rank may still change them."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._cursor = 0
        self._overwrite = False

    def write(self, text: str, now: float) -> Blocks:
        """The lines that are now final. A `print` of several lines gives them all at once, when it ends."""
        for piece in filter(None, _CONTROLS.split(text)):
            if self._cursor == len(self._rows):
                self._rows.append(_Row(now))
            row = self._rows[self._cursor]
            if piece[-1] == "\n":
                row.touched, self._overwrite = now, True
                self._cursor += 1
            elif piece == "\r":
                row.redrawn = self._overwrite = True
            elif piece in ("\x1b[A", "\x1b[1A"):
                self._cursor, self._overwrite = max(self._cursor - 1, 0), True
            elif not _CONTROLS.fullmatch(piece):
                row.text, self._overwrite = piece if self._overwrite else row.text + piece, False
            elif self._overwrite or piece == "\x1b[2K":
                row.text = ""
        # A nested progress bar moves down a row, draws, and comes back up.
        if text.endswith("\n") and not (self._rows[self._cursor - 1].redrawn or self._may_return()):
            return self.take_passed()
        return []

    def _may_return(self) -> bool:
        return self._cursor < len(self._rows) and self._rows[self._cursor].redrawn

    def take_passed(self) -> Blocks:
        """The rows above the cursor."""
        return self._take(self._cursor)

    def take_settled(self, now: float) -> Blocks:
        """The rows that the cursor left a while ago."""
        recent = (i for i in range(self._cursor) if now - self._rows[i].touched < _SETTLE_SECONDS)
        return self._take(next(recent, self._cursor))

    def take_all(self) -> Blocks:
        blocks = self.take_passed() + [[row.text] for row in self._rows if row.text.strip()]
        self._rows, self._overwrite = [], False
        return blocks

    def _take(self, count: int) -> Blocks:
        taken, self._rows[:count] = self._rows[:count], []
        self._cursor -= count
        blocks: Blocks = []
        for redrawn, rows in itertools.groupby(taken, lambda row: row.redrawn):
            texts = [row.text for row in rows]
            blocks += [[text.rstrip(" ")] for text in texts] if redrawn else [texts]
        return blocks

    def unfinished(self, now: float) -> list[str]:
        """Progress bars, and lines that have long been waiting for their end."""
        shown = (row for row in self._rows if row.redrawn or now - row.touched > _UNFINISHED_SECONDS)
        return [row.text.rstrip() for row in shown if row.text.strip()]
