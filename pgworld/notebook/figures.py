"""Gives each rank its own pyplot figures, as a process has."""

import collections
import functools
import sys
import weakref
from typing import Any

from pgworld.isolation.extending import own

_figure_tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _new_figure_table(_: Any) -> Any:
    table: Any = collections.OrderedDict()
    _figure_tables[id(table)] = table
    return table


@functools.cache
def keep_apart() -> None:
    own("matplotlib._pylab_helpers:Gcf.figs", copy=_new_figure_table)


def any_open() -> bool:
    """Whether a rank that is a thread has a figure that the end of a cell should show."""
    return any(_figure_tables.values()) and _is_inline()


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
