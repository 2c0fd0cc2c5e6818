"""Runs a cell's text, IPython's syntax included, on the ranks."""

import itertools
import keyword
import re
from typing import Any

from pgworld.per_rank import PerRank
from pgworld.world import World


def run_cell(
    shell: Any, world: World, cell: str, ranks: list[int] | None, header: str
) -> PerRank[Any] | None:
    """`header` stands for the lines above `cell` in the editor, so that line numbers are those shown there."""
    cell = cell.removeprefix("\ufeff").replace("\r\n", "\n")
    blank = len(list(itertools.takewhile(str.isspace, cell.splitlines(keepends=True))))
    source = header + "\n" * blank + shell.transform_cell(cell)
    filename = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=header + cell)
    if "get_ipython()" in source:
        _mention_names(world, cell, ranks)
    results = world.exec(source, ranks=ranks, filename=filename)
    if all(result is None for result in results) or _ends_in_semicolon(shell, source):
        return None
    return results


def _mention_names(world: World, cell: str, ranks: list[int] | None) -> None:
    """Ranks get their copies of the names in their code. A magic's code is only a string until it runs."""
    names = {name for name in re.findall(r"\w+", cell) if name.isidentifier() and not keyword.iskeyword(name)}
    world.exec(f"(lambda: [{', '.join(sorted(names))}]) and None", ranks=ranks)


def _ends_in_semicolon(shell: Any, source: str) -> bool:
    return ";" in source and bool(shell.displayhook.semicolon_at_end_of_expression(source))
