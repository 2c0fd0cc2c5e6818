"""Gives each rank its own `torch.compile` caches, limits, settings and lock."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

from pgworld.isolation.rank import current_state
from pgworld.patching import Patches, find
from pgworld.scheduler import current, holding_turn
from pgworld.source import Origin, origin_of

_CONVERT = "torch._dynamo.convert_frame"
_EVAL_FRAME = "torch._C._dynamo.eval_frame"


def never_compile(*functions: Any) -> None:
    """Like `torch._dynamo.disable`, but without a wrapper and without the seconds that importing it takes."""
    skip = find(f"{_EVAL_FRAME}:_FrameAction.SKIP")
    strategy = find(f"{_EVAL_FRAME}:_FrameExecStrategy")(skip, skip)
    for function in functions:
        find(f"{_EVAL_FRAME}:set_code_exec_strategy")(function.__code__, strategy)
        function._torchdynamo_disable = True


def forget(codes: set[CodeType]) -> None:
    """Drop a closed world's compiled code, which nobody else can use."""
    for code in codes:
        find(f"{_EVAL_FRAME}:reset_code")(code)


def _is_left_alone(original: Callable[..., bool], subject: Any, *args: Any, **kwargs: Any) -> bool:
    """After a graph break dynamo would compile pgworld's own frames, with one rank's state baked in."""
    ours = isinstance(subject, CodeType) and origin_of(subject.co_filename) == Origin.PGWORLD
    return ours or original(subject, *args, **kwargs)


def _token() -> int | None:
    state = current_state()
    return state.token if state else None


def _guard_by_rank(original: Callable[..., None], guarded: Any, *args: Any, **kwargs: Any) -> None:
    """Compiled code has the rank, its mesh coordinate and its groups baked in."""
    original(guarded, *args, **kwargs)
    manager, token = guarded.guard_manager, _token()
    manager.pgworld_token = token
    for root in filter(None, (manager.root, getattr(manager, "diff_guard_root", None))):
        arguments = (lambda _: _token() == token, ["compiled by another pgworld rank"])
        try:
            root.add_lambda_guard(*arguments, None)
        except TypeError:
            root.add_lambda_guard(*arguments)


def _is_mine(entry: Any) -> bool:
    return getattr(entry.guard_manager, "pgworld_token", None) == _token()


def _count_own_entries(original: Callable[..., Any], frame: Any, entries: Any, *total: int) -> Any:
    if state := current_state():
        state.isolation.compiled.add(frame.f_code)
    if isinstance(entries, list):
        return original(frame, list(filter(_is_mine, entries)))
    mine = []  # torch 2.11 passes the head of a linked list.
    while entries:
        mine += [entries] if _is_mine(entries) else []
        entries = entries.next
    matches = find("torch._dynamo.cache_size:_has_same_id_matched_objs")
    return dataclasses.replace(
        original(frame, None),
        num_cache_entries=len(mine),
        num_cache_entries_with_same_id_matched_objs=sum(matches(frame, entry) for entry in mine),
    )


class CompileLock(threading.local):
    """Compiling patches much of torch, so a rank keeps its turn throughout, except in a collective.

    That makes the lock itself needless among ranks, and lets them all reach a collective made under it.
    """

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._entered: list[contextlib.AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        self._entered.append(holding_turn(interruptible=True) if current() else self._lock)
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(None, None, None)


def _settings_by_rank(entry_type: type, patches: Patches) -> None:
    """Before torch 2.13, the compiler's settings are plain attributes rather than context variables."""
    unset = entry_type.user_override  # type: ignore[attr-defined]

    def get(entry: Any) -> Any:
        shared = vars(entry).get("user_override", unset)
        state = current_state()
        return state.compile_settings.get(id(entry), shared) if state else shared

    def put(entry: Any, value: Any) -> None:
        state = current_state()
        if state is None or state.isolation.imports.importing_for_all:
            vars(entry)["user_override"] = value
        else:
            state.compile_settings[id(entry)] = value

    patches.set(entry_type, "user_override", property(get, put))


def install(patches: Patches) -> None:
    def patch_dynamo() -> None:
        patches.wrap(f"{_CONVERT}:GuardedCode.__init__", _guard_by_rank)
        patches.wrap("torch._dynamo.trace_rules:check", _is_left_alone)
        patches.wrap(f"{_CONVERT}:compute_cache_size", _count_own_entries)
        patches.set(find(f"{_CONVERT}:"), "compile_lock", CompileLock(find(f"{_CONVERT}:compile_lock")))
        entry_type = find("torch.utils._config_module:_ConfigEntry")
        if hasattr(entry_type, "user_override"):
            _settings_by_rank(entry_type, patches)

    patches.once_imported(_CONVERT, patch_dynamo)
