"""Each rank's table of open pyplot figures."""

import collections
import weakref
from typing import Any

_tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new(_: Any) -> Any:
    table: Any = collections.OrderedDict()
    _tables[id(table)] = table
    return table


def any_figure() -> bool:
    return any(_tables.values())
