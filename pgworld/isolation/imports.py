"""The user's own modules are imported once for each rank. Installed ones are imported once for all."""

import contextlib
import importlib.machinery
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pgworld.failures import entries_of, origin_at
from pgworld.isolation.rank import current_state
from pgworld.isolation.slots import ABSENT, Spread, attribute_slot, item_slot, same
from pgworld.isolation.torch_world import local
from pgworld.patching import Patches
from pgworld.source import Origin, find_site, origin_of

if TYPE_CHECKING:
    from pgworld.isolation.world_state import Isolation

_ALWAYS_PRIVATE = ("loguru",)
"""Packages that are set up once for each process, unless the caller has imported them already."""


class Imports:
    def __init__(self, isolation: "Isolation", private_packages: Sequence[str]) -> None:
        self._isolation = isolation
        unused = [name for name in _ALWAYS_PRIVATE if name not in sys.modules]
        self._private_packages = tuple(f"{name}." for name in (*private_packages, *unused))
        self._installed_packages = set(sys.stdlib_module_names)
        self._imported_by_name: set[tuple[Any, ModuleType]] = set()
        self._imported_by_one: set[str] = set()
        self.private: set[str] = set()
        for name in list(sys.modules) if private_packages else ():
            if f"{name}.".startswith(self._private_packages) and not _is_native(sys.modules[name]):
                self._make_private(name)

    @property
    def importing_for_all(self) -> bool:
        return local.imports_for_all > 0

    def load(self, name: str, load: Callable[[], ModuleType]) -> ModuleType:
        if name in sys.modules:
            if name not in self.private and _is_users(sys.modules[name]):
                self._bind_import_by_name(sys.modules[name])
            return load()
        spec = self._private_spec(name)
        if spec is None:
            with self._for_all():
                return load()
        if name not in self.private:
            self._make_private(name)
            with contextlib.suppress(AttributeError, ImportError, SyntaxError):
                self._isolation.bindings.extend(spec.loader.get_code(name), spec.parent)
        try:
            module = load()
        except Exception as error:
            if name in self._imported_by_one:
                _blame_shared_package(error, name)
            raise
        self._imported_by_one.add(name)
        return module

    def load_by_hand(self, spec: Any) -> None:
        """The program makes a module from a file, and may enter it in `sys.modules` itself."""
        is_users = spec.has_location and origin_of(spec.origin) == Origin.USER
        if is_users and not self.importing_for_all and spec.name not in {*self.private, *sys.modules}:
            self._make_private(spec.name)

    def _bind_import_by_name(self, module: ModuleType) -> None:
        """`importlib.import_module` has found one of the caller's modules, which no bytecode names."""
        code = find_site(sys._getframe()).code
        if (code, module) not in self._imported_by_name:
            self._imported_by_name.add((code, module))
            self._isolation.bindings.extend(code, "", module)

    def _private_spec(self, name: str) -> Any:
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        chosen = f"{name}.".startswith(self._private_packages)
        if not chosen and top in self._installed_packages and not _is_users(sys.modules.get(top)):
            return None
        if parent:
            importlib.import_module(parent)
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
        if spec is None or isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
            return None
        path = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
        if chosen or (path and origin_of(path) == Origin.USER):
            return spec
        if path and not parent:
            self._installed_packages.add(top)
        return None

    def _make_private(self, name: str) -> None:
        self.private.add(name)
        slots = [item_slot(sys.modules, name, lambda _: ABSENT)]
        parent, _, child = name.rpartition(".")
        if parent in sys.modules and parent not in self.private:
            slots.append(attribute_slot(sys.modules[parent], child, same, spread=Spread.NOBODY))
        self._isolation.swapper.add(*slots)

    @contextlib.contextmanager
    def _for_all(self) -> Iterator[None]:
        outermost, began = not self.importing_for_all, time.perf_counter()
        local.imports_for_all += 1
        try:
            with self._isolation.swapper.on_behalf_of_all() if outermost else contextlib.nullcontext():
                yield
        finally:
            local.imports_for_all -= 1
            if outermost:
                self._isolation.catch_up()
                if state := current_state():
                    state.clock_origin += time.perf_counter() - began  # It was not this rank's work alone.


def _blame_shared_package(error: Exception, module: str) -> None:
    """A package's registry refuses a second entry under one name, and ranks each make theirs."""
    innermost = entries_of(error)[-1]
    package = innermost.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    if origin_at(innermost) in (Origin.INSTALLED, Origin.FRAMEWORK) and not hasattr(error, "__notes__"):
        remedy = (
            f"private_modules=[{package!r}]"
            if origin_at(innermost) == Origin.INSTALLED
            else "host='processes'"
        )
        error.add_note(
            f"Another rank has imported {module} already, and ranks share the package {package}. "
            f"If that is the cause, pass {remedy}, or import {module} outside the world."
        )


def _is_native(module: ModuleType | None) -> bool:
    return isinstance(getattr(module, "__loader__", None), importlib.machinery.ExtensionFileLoader)


def _is_users(module: ModuleType | None) -> bool:
    file = vars(module).get("__file__") if module else None
    return bool(file) and origin_of(file) == Origin.USER


def _find_and_load(original: Callable[..., ModuleType], name: str, *args: Any) -> ModuleType:
    state = current_state()
    if state is None:
        return original(name, *args)
    return state.isolation.imports.load(name, lambda: original(name, *args))


def _module_from_spec(original: Callable[[Any], ModuleType], spec: Any) -> ModuleType:
    if state := current_state():
        state.isolation.imports.load_by_hand(spec)
    return original(spec)


def _get_module_lock(original: Callable[[str], Any], name: str) -> Any:
    # With one lock for all ranks, a collective at import time would keep the others from reaching it.
    state = current_state()
    return original(
        f"{name} on rank {state.token}" if state and name in state.isolation.imports.private else name
    )


def install(patches: Patches) -> None:
    patches.wrap("importlib._bootstrap:_find_and_load", _find_and_load)
    patches.wrap("importlib._bootstrap:_get_module_lock", _get_module_lock)
    patches.wrap("importlib.util:module_from_spec", _module_from_spec)
