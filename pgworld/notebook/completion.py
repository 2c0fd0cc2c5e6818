"""Tab completion of the ranks' variables."""

import contextlib
import functools

from pgworld.world import World


def complete(world: World | None, text: str) -> list[str]:
    """What `text`, a name or a chain of attributes, may become. Attributes are those on the first rank."""
    *path, start = text.split(".")
    if world is None or not text:
        return []
    names: list[str] = []
    if not path:
        names = world.names()
    elif path[0] in world:
        with contextlib.suppress(Exception):  # A property may need its rank.
            names = dir(functools.reduce(getattr, path[1:], world[path[0]][0]))
    hidden = {"": "_", "_": "__"}.get(start, ())  # Private names show once their underscore is typed.
    return [
        ".".join([*path, name]) for name in names if name.startswith(start) and not name.startswith(hidden)
    ]
