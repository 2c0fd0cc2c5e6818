"""Lets users add to the table of what a rank owns."""

from collections.abc import Callable
from typing import Any

from pgworld.errors import UnsupportedError, UsageError
from pgworld.isolation import slots
from pgworld.isolation.rank import current_state
from pgworld.isolation.table import TABLE
from pgworld.patching import is_imported


def own(
    holder: Any = None,
    name: str | None = None,
    *,
    contents: bool = False,
    get: Callable[[], Any] | None = None,
    set: Callable[[Any], object] | None = None,
    copy: Callable[[Any], Any] = slots.copy_container,
) -> None:
    """Give every rank, in open and future worlds, its own value of a piece of process-wide state.

    `own("package.module:Class.attribute")` or `own(obj, "attribute")` names an attribute; the first form
    waits until the module is imported. Each rank starts with `copy(value)`, which by default copies a dict,
    list or set. With `contents=True` the container stays one object and its contents are swapped.
    `own(get=..., set=...)` is for state behind two functions.
    """
    if get is not None and set is not None and holder is None:
        declaration = slots.fixed(slots.Slot(get, set, copy))
    elif isinstance(holder, str) and name is None and ("." in holder or ":" in holder):
        path = holder if ":" in holder else ":".join(holder.rsplit(".", 1))
        declaration = slots.contents(path) if contents else slots.private(path, copy)
    elif isinstance(name, str) and hasattr(holder, name):
        slot = (
            slots.contents_slot(getattr(holder, name))
            if contents
            else slots.attribute_slot(holder, name, copy)
        )
        declaration = slots.fixed(slot)
    else:
        raise UsageError(
            "own() takes 'module:attribute', an object and one of its attributes' names, or get= and set="
        )
    if is_imported(declaration.module):
        try:
            declaration.resolve()
        except UnsupportedError:
            raise UsageError(f"cannot own {holder!r}: there is no such attribute") from None
    TABLE.append(declaration)
    if state := current_state():
        state.isolation.catch_up()
