"""`%autoranks`: turns each cell that the user runs into a `%%ranks` cell."""

import ast
import re
from collections.abc import Callable
from typing import Any

from pgworld.world import World

_AROUND_A_CELL = re.compile(r"%%(time|timeit|capture|prun)\b.*\n")
_ABOUT_THE_WORLD = re.compile(
    r"^[ \t]*(%(world|autoranks)\b|(world|autoranks)( +(stop|on|off|\d+))? *$)", re.M
)
_ABOUT_THE_SHELL = re.compile(
    r"#.*|(exit|quit)(\(\))?|\?*%.*\?|\?+%.*|!(pip|uv|conda)\b.*"
    r"|%(debug|pdb|tb|xmode|(re|un)?load_ext|pip|uv|conda|mamba|matplotlib|config|history|lsmagic|reset)\b.*"
)


def _goes_to_ranks(cell: str) -> bool:
    """All cells do, but those of another cell magic and those that steer the world or the shell itself."""
    cell = cell.strip()
    if wrapper := _AROUND_A_CELL.match(cell):
        return _goes_to_ranks(cell[wrapper.end() :])
    if cell.startswith("%%") or _ABOUT_THE_WORLD.search(cell):
        return False
    return not all(_ABOUT_THE_SHELL.fullmatch(line.strip()) for line in cell.splitlines() if line.strip())


class Automatic(ast.NodeTransformer):
    """Acts on the syntax tree, since IPython's text transformers also get text that is no cell."""

    def __init__(self, shell: Any, running_world: Callable[[], World | None]) -> None:
        self._shell, self._running_world = shell, running_world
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
        self._cell = info.raw_cell if typed and _goes_to_ranks(info.raw_cell) else None

    def visit(self, node: ast.AST) -> ast.AST:
        cell, self._cell = self._cell, None
        if cell is None or self._uses_world(node):
            return node
        if wrapper := _AROUND_A_CELL.match(cell.lstrip()):
            rest = cell.lstrip()[wrapper.end() :]
            return ast.parse(self._shell.transform_cell(f"{wrapper[0]}%%ranks {self.targets}\n{rest}"))
        magics = "get_ipython().magics_manager.registry['WorldMagics']"
        return ast.parse(f"{magics}.run({self.targets!r}, {cell!r})")

    def _uses_world(self, tree: ast.AST) -> bool:
        """No rank can run `world["x"]`, unless `world` is a variable of its own."""
        uses = {
            type(node.ctx) for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == "world"
        }
        bound = any(isinstance(node, ast.arg) and node.arg == "world" for node in ast.walk(tree))
        return uses == {ast.Load} and not bound and "world" not in (self._running_world() or ())
