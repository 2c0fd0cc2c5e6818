"""`pgworld.show`."""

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
    picture._show()
    return picture
