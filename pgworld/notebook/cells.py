"""Runs a cell's text, IPython's syntax included, on the ranks."""

import io
import itertools
import keyword
import re
import tokenize
from functools import partial
from typing import Any

from IPython.utils.dir2 import get_real_method

from pgworld.notebook.world import NotebookWorld
from pgworld.per_rank import PerRank
from pgworld.reprs import drawn_together, rich_html

_OTHER_FORMS = ("_repr_mimebundle_", "_repr_markdown_", "_repr_latex_", "_repr_json_", "_repr_javascript_")


def run_cell(
    shell: Any, world: NotebookWorld, cell: str, ranks: list[int] | None, header: str
) -> PerRank[Any] | None:
    """`header` stands for the lines above `cell` in the editor, so that line numbers match it."""
    cell = cell.removeprefix("\ufeff").replace("\r\n", "\n")
    source = _to_python(shell, cell, header)
    filename = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=header + cell)
    if "get_ipython()" in source:
        _mention_names(world, cell, ranks)
    results = world.exec(source + "\npass" * _ends_in_semicolon(source), ranks=ranks, filename=filename)
    if all(result is None for result in results):
        return None
    if not drawn_together(results) and all(result is None or _displays_itself(result) for result in results):
        world.display(results)
        return None
    return results


def _displays_itself(value: Any) -> bool:
    """Widgets, Markdown and the like cannot stand inside the HTML of a `PerRank`."""
    has = partial(get_real_method, value)
    return bool(has("_ipython_display_")) or (any(map(has, _OTHER_FORMS)) and rich_html(value) is None)


def _mention_names(world: NotebookWorld, cell: str, ranks: list[int] | None) -> None:
    """Ranks get their copies of the names in their code. A magic's code is only a string until it runs."""
    names = {name for name in re.findall(r"\w+", cell) if name.isidentifier() and not keyword.iskeyword(name)}
    world.exec(f"(lambda: [{', '.join(sorted(names))}]) and None", ranks=ranks)


def _to_python(shell: Any, cell: str, header: str) -> str:
    """Not `shell.transform_cell`, which would take a rank's variable `config` or `store` for a magic."""
    header += "".join("\n" for _ in itertools.takewhile(str.isspace, cell.splitlines(keepends=True)))
    try:
        lines = shell.input_transformer_manager.transform_cell(cell).splitlines(keepends=True)
    except SyntaxError:
        return header + cell.lstrip("\n")  # Compiling it reports the error, with the right line.
    for transform in shell.input_transformers_post:
        lines = transform(lines)
    return header + "".join(lines)


def _ends_in_semicolon(source: str) -> bool:
    if ";" not in source:
        return False
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (SyntaxError, tokenize.TokenError):
        return False
    return [t.string for t in tokens if t.string.strip() and t.type != tokenize.COMMENT][-1:] == [";"]
