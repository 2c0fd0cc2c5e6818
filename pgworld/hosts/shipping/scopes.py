"""In a rank's process: its variables, and the globals of the functions that it was sent."""

import builtins
import importlib.util
import io
import linecache
import pickle
import sys
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pgworld.errors import UsageError
from pgworld.isolation.namespace import Recorder
from pgworld.isolation.slots import ABSENT
from pgworld.patching import Patches

NAMESPACE = "namespace"
"""The key of the scope that `World.exec` runs in."""
Variable = tuple[Hashable, str]
"""A scope's key, and a name."""


@dataclass
class Parcel:
    """A pickled value, and what must be in place before it is opened."""

    payload: bytes = b""
    loans: list[tuple[Variable, bytes | UsageError | None]] = field(default_factory=list)
    """Each variable that has changed: its value, or why that cannot be sent, or None if it has gone."""
    forgotten: list[int] = field(default_factory=list)
    sources: dict[str, list[str]] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)
    """Submodules that the code reaches as attributes."""
    sent_modules: set[str] = field(default_factory=set)
    """Those whose contents travel by value, since the rank cannot import them."""


def importable(name: str) -> bool:
    """Whether an import would find this module, if it were not there already."""
    path, parts = None, name.split(".")
    for count in range(1, len(parts) + 1):
        prefix = ".".join(parts[:count])
        try:
            spec = next(filter(None, (finder.find_spec(prefix, path) for finder in sys.meta_path)), None)
        except KeyError:  # A namespace package inside one that has not been imported.
            return importlib.util.find_spec(name) is not None
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, kept: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._kept = kept

    def persistent_load(self, token: int) -> Any:
        return self._kept[token]


class Scopes:
    def __init__(self, starting_names: dict[str, Any]) -> None:
        global _active
        _active = self
        self.namespace: dict[str, Any] = {"__name__": "__main__", **starting_names}
        self._scopes: dict[Hashable, dict[str, Any]] = {NAMESPACE: self.namespace}
        self._written = set(starting_names)
        self._lent: dict[str, Any] = {"__name__": "__main__"}
        self._refused: dict[Variable, UsageError] = {}
        self._kept: dict[int, Any] = {}
        self._classes: dict[int, type] = {}
        self.stand_ins: dict[int, Any] = {}
        """How to name the caller's classes to the caller. Sending them back would overwrite their methods."""

    def close(self) -> None:
        """An engine lives on, and must not keep the world's tensors."""
        for holder in (self._scopes, self._lent, self._kept, self._classes):
            holder.clear()
        self.namespace = {}

    def open(self, parcel: Parcel) -> Any:
        for file, lines in parcel.sources.items():
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
        importlib.invalidate_caches()
        own = self.own()
        for variable, data in parcel.loans:
            self._borrow(variable, data, own)
        for token in parcel.forgotten:
            self._kept.pop(token, None)
        self.namespace.update((name, value) for name, value in self._lent.items() if name not in own)
        for name in parcel.modules:
            importlib.import_module(name)
        return self._load(parcel.payload)

    def _borrow(self, variable: Variable, data: bytes | UsageError | None, own: set[str]) -> None:
        key, name = variable
        scope = self._scopes.setdefault(key, {})
        holder = self._lent if key == NAMESPACE else scope
        holder.pop(name, None)
        if key == NAMESPACE and name not in own:
            scope.pop(name, None)
        self._refused.pop(variable, None)
        if isinstance(data, bytes):
            try:
                holder[name] = self._load(data)
            except Exception as error:
                self._refused[variable] = UsageError(
                    f"the variable {name} cannot be unpickled here: {error!r}"
                )
        elif data is not None:
            self._refused[variable] = data

    def _load(self, data: bytes) -> Any:
        value, kept, classes = _Unpacker(data, self._kept).load()
        self._kept.update(kept)
        self._classes.update(classes)
        self.stand_ins.update((id(kind), (callers_class, (token,))) for token, kind in classes.items())
        return value

    def refused(self) -> set[Variable]:
        return set(self._refused)

    def own(self) -> set[str]:
        """The names that the rank has set."""
        variables = self.namespace
        self._written.update(n for n, value in variables.items() if self._lent.get(n, ABSENT) is not value)
        return (self._written & variables.keys()) - {"__builtins__"}

    def assign(self, name: str, value: Any) -> None:
        self.namespace[name] = value
        self._written.add(name)

    def delete(self, name: str) -> None:
        self.namespace.pop(name, None)
        self._written.discard(name)

    def evaluate(self, code: types.CodeType) -> Any:
        return eval(code, self.namespace, Recorder(self.namespace, self._written))

    def explain(self, error: BaseException) -> BaseException:
        """A variable that could not be sent matters only once the rank reaches for it."""
        if isinstance(error, NameError):
            for (_, name), refusal in self._refused.items():
                if name == error.name:
                    return UsageError(*refusal.args).with_traceback(error.__traceback__)
        return error

    def publish(self, modules: set[str], patches: Patches) -> None:
        """Let plain pickle find what was sent by value, as `torch.save` and `all_gather_object` need."""
        for name in modules | {"__main__"}:
            if package := name.rpartition(".")[0]:
                try:
                    importlib.import_module(package)
                except ImportError:
                    self.publish({package}, patches)
            if name not in sys.modules:
                sys.modules[name] = types.ModuleType(name)
                patches.on_undo(partial(sys.modules.pop, name, None))
            if "__getattr__" not in vars(sys.modules[name]):
                patches.set(sys.modules[name], "__getattr__", partial(self._find, name))

    def _find(self, module: str, name: str) -> Any:
        scopes = [scope for scope in self._scopes.values() if scope.get("__name__") == module]
        classes = {kind.__qualname__: kind for kind in self._classes.values() if kind.__module__ == module}
        for scope in [*scopes, classes] if not name.startswith("__") else []:
            if name in scope:
                return scope[name]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")


_active: Scopes
callers_classes: dict[int, type] = {}
"""In the caller's process: the classes that its open worlds have sent by value."""


def scope(key: Hashable, identity: dict[str, Any]) -> dict[str, Any]:
    found = _active._scopes.setdefault(key, {})
    if key != NAMESPACE and "__name__" not in found:
        found.update(identity, __builtins__=builtins)
    return found


def callers_class(token: int) -> type:
    return callers_classes[token]
