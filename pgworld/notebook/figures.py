"""Shows ranks' pyplot figures at the end of a cell."""

import sys

from pgworld.isolation import figure_tables


def any_open() -> bool:
    """Whether a rank that is a thread has a figure that the end of a cell should show."""
    return figure_tables.any_figure() and _is_inline()


def show_open() -> None:
    """On a rank: what the inline backend does at the end of a plain cell."""
    if _is_inline():
        sys.modules["matplotlib.pyplot"].show()


def _is_inline() -> bool:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return bool(pyplot and "inline" in pyplot.get_backend())


def open_here() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()


def close_all_but(numbers: set[int]) -> None:
    """A figure that comes from another process, inside a result, opens itself here too."""
    for number in open_here() - numbers:
        sys.modules["matplotlib.pyplot"].close(number)
