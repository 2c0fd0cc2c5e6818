"""Lets every rank define the same operators with `torch.library`, and run its own kernels for them.

torch's dispatcher is the whole process's, and takes one definition of an operator and one kernel for each
key. So what ranks register alike is registered once, with a kernel that passes the call on to the running
rank's. It is withdrawn when the last of them lets go.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pgworld.isolation.claims import own_item
from pgworld.isolation.compiling import never_compile
from pgworld.isolation.rank import RankState, current_state
from pgworld.isolation.slots import ABSENT
from pgworld.patching import Patches, find
from pgworld.source import Origin, origin_of

_GO_BETWEENS = (
    "pgworld.isolation",
    "pgworld.patching",
    "torch.library",
    "torch._library",
    "functools",
    "contextlib",
)
_Key = tuple[str, str]
"""An operator's qualified name, and a dispatch key. The key of its definition is empty."""


@dataclass
class _Registration:
    form: Any = None
    """What was registered. A rank that registers something else replaces it."""
    library: Any = None
    result: Any = None
    kernels: dict["_RankLibrary", tuple[Callable[..., Any], bool] | None] = field(default_factory=dict)
    """For each library that wants this: its kernel if it has one, and whether that takes the key set."""

    def withdraw(self) -> None:
        if self.library is not None:
            self.library.reset()
        self.form = self.library = None

    def run_kernel(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A thread that has registered none gets the latest."""
        state, latest_first = current_state(), list(self.kernels)[::-1]
        library = next((each for each in latest_first if each.rank is state), latest_first[0])
        chosen = self.kernels[library]
        assert chosen is not None
        kernel, takes_keys = chosen
        return kernel(keys, *args, **kwargs) if takes_keys else kernel(*args, **kwargs)


never_compile(_Registration.run_kernel)
_registrations: dict[_Key, _Registration] = {}


class _RankLibrary:
    """Stands for the C++ half of a rank's `torch.library.Library`."""

    def __init__(self, rank: RankState, namespace: str, native: Any) -> None:
        self.rank: RankState | None = rank
        self._namespace, self._native = namespace, native

    def define(self, schema: str, *settings: Any) -> Any:
        head, bracket, rest = schema.strip().partition("(")
        name = self._qualified(head.strip())
        earlier = _registrations.get((name, ""))
        if earlier and any(library.rank is self.rank for library in earlier.kernels):
            return self._native.define(schema, *settings)  # For torch's own error.
        own_item(find("torch._library.simple_registry:singleton._data"), name, _nothing)
        if earlier is None and _is_defined(name, bracket + rest):
            return head.partition(".")[0]  # The caller has defined the same operator.
        _anchor(name)
        return self._register((name, ""), "FRAGMENT", "define", schema, *settings)

    def impl(self, name: str, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
        place = (self._qualified(name), key)
        entry = _registrations.setdefault(place, _Registration())
        # torch knows its fallthrough by identity.
        shared = kernel if kernel is torch.library.fallthrough_kernel else entry.run_kernel
        self._register(place, "IMPL", "impl", place[0], key, shared, True)
        entry.kernels[self] = kernel, with_keyset

    def register_ad_inplace_or_view_fallback(self, name: str) -> None:
        place = (self._qualified(name), "ADInplaceOrView")
        self._register(place, "IMPL", "register_ad_inplace_or_view_fallback", name)

    def reset(self) -> None:
        self.rank = None
        self._native.reset()
        for key, entry in reversed(list(_registrations.items())):
            entry.kernels.pop(self, None)
            if not entry.kernels:
                _registrations.pop(key, None)
                entry.withdraw()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def _qualified(self, name: str) -> str:
        return name if "::" in name else f"{self._namespace}::{name}"

    def _register(self, key: _Key, kind: str, method: str, *arguments: Any) -> Any:
        entry = _registrations.setdefault(key, _Registration())
        entry.kernels.setdefault(self)  # So that a collection in the middle of this leaves the entry be.
        if entry.form != (method, arguments):
            entry.withdraw()
            entry.library = find("torch._C:_dispatch_library")(kind, self._namespace, "")
            entry.result = getattr(entry.library, method)(*arguments)
            entry.form = method, arguments
        return entry.result


def _is_defined(name: str, signature: str) -> bool:
    packet, _, overload = name.partition(".")
    try:
        return torch._C._get_schema(packet, overload) == torch._C.parse_schema(name + signature)
    except RuntimeError:
        return False


@functools.cache
def _anchor(name: str) -> Any:
    """Keeps the dispatcher's entry for good. Otherwise an operator that outlived its world would crash."""
    library = find("torch._C:_dispatch_library")("IMPL", name.partition("::")[0], "")
    library.impl(name, "TESTING_ONLY_GenericMode", torch.library.fallthrough_kernel)
    return library


def _nothing(_: Any) -> Any:
    return ABSENT


def _rank_that_asks() -> RankState | None:
    """None for installed code, which registers its operators once for everyone."""
    state = current_state()
    if state is None:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_GO_BETWEENS):
            runs_on_each = not state.isolation.imports.importing_for_all
            users = runs_on_each and origin_of(frame.f_code.co_filename) == Origin.USER
            return state if users or module in state.isolation.imports.private else None
    return None


def _open(original: Callable[..., None], library: Any, ns: str, kind: str, dispatch_key: str = "") -> None:
    state = _rank_that_asks()
    # Only one library of a process may be a namespace's "DEF".
    original(library, ns, "FRAGMENT" if state and kind == "DEF" else kind, dispatch_key)
    if state is not None:
        library.kind, library.m = kind, _RankLibrary(state, ns, library.m)
        withdraw = weakref.finalize(library, library.m.reset)
        state.isolation.at_close.append(functools.partial(_close, weakref.ref(library), withdraw))


def _close(reference: Callable[[], Any], withdraw: Callable[[], object]) -> None:
    withdraw()
    if (library := reference()) is not None:
        library._destroy()
        library._op_defs.clear()  # Or collecting it would disturb a later world's operators of these names.


def _add_kernel(original: Callable[..., None], library: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(library.m, _RankLibrary):
        return original(library, *args, **kwargs)
    # torch's record of kernels is the process's, so it neither refuses a rank's nor keeps it.
    original(library, *args, **kwargs | {"allow_override": True})
    find("torch.library:_impls").difference_update(library._op_impls)
    return library._op_impls.clear()


def _add_fake(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(getattr(kwargs.get("lib"), "m", None), _RankLibrary):
        kwargs["allow_override"] = True
    return original(*args, **kwargs)


def _library_for(original: Callable[[str, str], Any], namespace: str, name: str) -> Any:
    """`custom_op` destroys an earlier definition of the name, which must not be another rank's."""
    if _rank_that_asks():
        for table in ("OPDEF_TO_LIB", "OPDEFS"):
            own_item(find(f"torch._library.custom_ops:{table}"), f"{namespace}::{name}", _nothing)
    return original(namespace, name)


def install(patches: Patches) -> None:
    patches.wrap("torch.library:Library.__init__", _open)
    patches.wrap("torch.library:Library.impl", _add_kernel)
    patches.wrap("torch._library.fake_impl:FakeImplHolder.register", _add_fake)
    patches.wrap("torch._library.custom_ops:get_library_allowing_overwrite", _library_for)
