"""`%autoranks`: turns each cell that the user runs into a `%%ranks` cell."""

import ast
import re
from typing import Any

_AROUND_A_CELL = re.compile(r"%%(time|timeit|capture|prun)\b.*\n")
_ABOUT_THE_WORLD = re.compile(
    r"^[ \t]*(%(world|autoranks)\b|(world|autoranks)( +(stop|on|off|\d+))? *$)", re.M
)
_ABOUT_THE_SHELL = re.compile(
    r"#.*|(exit|quit)(\(\))?|\?*%.*\?|\?+%.*|!(pip|uv|conda)\b.*"
    r"|%(debug|pdb|tb|xmode|(re|un)?load_ext|pip|uv|conda|mamba|matplotlib|config|history|lsmagic|reset)\b.*"
)


def goes_to_ranks(cell: str) -> bool:
    """All cells do, but those of another cell magic and those that steer the world or the shell itself."""
    cell = cell.strip()
    if wrapper := _AROUND_A_CELL.match(cell):
        return goes_to_ranks(cell[wrapper.end() :])
    if cell.startswith("%%") or _ABOUT_THE_WORLD.search(cell):
        return False
    return not all(_ABOUT_THE_SHELL.fullmatch(line.strip()) for line in cell.splitlines() if line.strip())


class Automatic(ast.NodeTransformer):
    """Acts on the syntax tree, since IPython also passes text that is no cell through its text transformers."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cell: str | None = None
        self.targets: str | None = None
        """What stood after `%autoranks`. None while it is off."""

    def switch(self, targets: str | None) -> None:
        if self.targets is None and targets is not None:
            self._shell.events.register("pre_run_cell", self._note_cell)
            self._shell.ast_transformers.append(self)
        elif self.targets is not None and targets is None:
            self._shell.events.unregister("pre_run_cell", self._note_cell)
            self._shell.ast_transformers.remove(self)
        self.targets, self._cell = targets, None

    def _note_cell(self, info: Any) -> None:
        # Front ends run code of their own, such as a variable viewer's, and keep it out of the history.
        typed = info.store_history or not hasattr(self._shell, "kernel")
        self._cell = info.raw_cell if typed and goes_to_ranks(info.raw_cell) else None

    def visit(self, node: ast.AST) -> ast.AST:
        cell, self._cell = self._cell, None
        if cell is None:
            return node
        if wrapper := _AROUND_A_CELL.match(cell.lstrip()):
            rest = cell.lstrip()[wrapper.end() :]
            return ast.parse(self._shell.transform_cell(f"{wrapper[0]}%%ranks {self.targets}\n{rest}"))
        magics = "get_ipython().magics_manager.registry['WorldMagics']"
        return ast.parse(f"{magics}.run({self.targets!r}, {cell!r})")
