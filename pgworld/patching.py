"""Changes to other modules that last while a world is open."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from pgworld.errors import UnsupportedError

_ABSENT = object()
_routes: dict[str, tuple[Any, Any, Callable[..., Any]]] = {}


def find(path: str) -> Any:
    """The object at `module:dotted.name`, or an error that names what has gone."""
    module, _, name = path.partition(":")
    try:
        found = sys.modules.get(module) or importlib.import_module(module)
        return functools.reduce(getattr, name.split("."), found) if name else found
    except (AttributeError, ModuleNotFoundError) as error:
        package = module.partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", sys.version.split()[0])
        raise UnsupportedError(
            f"pgworld relies on {path.replace(':', '.')}, which {package} {version} does not have"
        ) from error


def find_holder(path: str) -> tuple[Any, str]:
    """For `module:a.b.c`, the object `a.b` and the name `c`."""
    holder, last = _split_last(path)
    return find(holder), last


@functools.cache
def _split_last(path: str) -> tuple[str, str]:
    module, _, name = path.partition(":")
    holder, _, last = name.rpartition(".")
    return f"{module}:{holder}", sys.intern(last)


def is_imported(module: str) -> bool:
    """Whether `module` has finished importing."""
    found = sys.modules.get(module)
    return found is not None and not getattr(getattr(found, "__spec__", None), "_initializing", False)


class Patches:
    """Replacements that can all be taken back."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._waiting: list[tuple[str, Callable[[], None]]] = []

    def set(self, holder: Any, name: str, value: Any) -> None:
        before = vars(holder).get(name, _ABSENT) if hasattr(holder, "__dict__") else getattr(holder, name)
        setattr(holder, name, value)

        def undo() -> None:
            # If someone has patched over us, theirs stays. Ours passes through outside a rank.
            if getattr(holder, "__dict__", {}).get(name, value) is not value:
                return
            if before is _ABSENT:
                delattr(holder, name)
            else:
                setattr(holder, name, before)

        self.on_undo(undo)

    def wrap(self, path: str, replacement: Callable[..., Any]) -> None:
        """Route calls of the function at `path` to `replacement(original, *args, **kwargs)`."""
        holder, name = find_holder(path)
        wrapper = _route(path, getattr(holder, name, None) or find(path), replacement)
        static = isinstance(vars(holder).get(name), staticmethod | classmethod)
        self.set(holder, name, staticmethod(wrapper) if static else wrapper)

    def wrap_decorated(self, path: str, replacement: Callable[..., Any]) -> None:
        """Like `wrap`, but beneath the function's decorator, so that earlier imports of it are routed too."""
        outer = find(path)
        inner = find(f"{path}.__wrapped__")
        (cell,) = (cell for cell in outer.__closure__ if cell.cell_contents is inner)
        self.set(cell, "cell_contents", _route(path, inner, replacement))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def once_imported(self, module: str, action: Callable[[], None]) -> None:
        """Run `action` when `module` is there. Importing it ourselves could take seconds."""
        if is_imported(module):
            action()
        else:
            self._waiting.append((module, action))

    def wrap_once_imported(self, path: str, replacement: Callable[..., Any]) -> None:
        self.once_imported(path.partition(":")[0], functools.partial(self.wrap, path, replacement))

    def catch_up(self) -> None:
        for entry in [entry for entry in self._waiting if is_imported(entry[0])]:
            self._waiting.remove(entry)
            entry[1]()

    def undo(self) -> None:
        self._waiting.clear()
        while self._undo:
            self._undo.pop()()


def _route(path: str, original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    # Every first world sets the same patches, and starts sooner if their wrappers are kept.
    kept = _routes.get(path)
    if kept is not None and kept[0] is original and kept[1] == replacement:
        return kept[2]

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    _routes[path] = original, replacement, routed
    return routed
