"""`pgworld.show`."""

import sys
from typing import Any

from pgworld.pictures.choosing import draw
from pgworld.pictures.picture import Picture


def show(thing: Any, view: str | None = None, **options: Any) -> Picture:
    """Display a picture of `thing`, or print its text form in a terminal, and return the picture.

    `thing` is a DTensor, model, mesh, trace, estimate, `Memory`, MemTracker or DebugMode; a `PerRank` of
    those; or a dict of traces or memories to compare. No collective runs. A trace's views are "timeline",
    "table", "traffic", "collective" and "estimate".
    """
    picture = draw(thing, view, **options)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and "text/html" in shell.display_formatter.active_types:
        _publish(picture)
    else:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(picture.text.replace("…", "...").encode(encoding, "replace").decode(encoding))
        picture._just_printed = shell is None
    if shell is not None:
        _skip_echo(picture, shell)
    return picture


def _publish(picture: Picture) -> None:
    from IPython.display import display

    bundle, metadata = picture._bundle()
    display(bundle, metadata=metadata, raw=True)


def _skip_echo(picture: Picture, shell: Any) -> None:
    """As the value of the cell that has just shown it, the picture does not appear again."""
    cell = shell.execution_count

    def display_once_more() -> None:
        del vars(picture)["_ipython_display_"]
        if shell.execution_count != cell:
            _publish(picture)

    vars(picture)["_ipython_display_"] = display_once_more
