"""Finds out what a value holds, and copies it for a rank."""

import argparse
import ast
import collections
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from pgworld.source import Origin, origin_of

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_PLAIN = frozenset({dict, list, tuple, set, frozenset})
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_OWNED = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, np.ndarray, *_GENERATORS)
_CONTAINERS = (
    *(*_PLAIN, bytearray, collections.deque, collections.UserDict),
    *(types.SimpleNamespace, argparse.Namespace, functools.partial, types.MethodType),
    *(torch.utils.data.Dataset, torch.utils.data.DataLoader, torch.utils.data.Sampler, torch.amp.GradScaler),
)
_SHARED = (
    type,
    types.ModuleType,
    types.FunctionType,
    enum.Enum,
    threading.Thread,
    np.memmap,
    random.SystemRandom,
)
_LOCKS: dict[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_MADE_AFRESH = {ThreadPoolExecutor, itertools.count, *_LOCKS}
_IMMUTABLE_TYPE = 1 << 8
CACHED_FUNCTION = type(functools.cache(abs))


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = vars(module).get("__file__") if module else None
    if file is None:  # Defined in a notebook or by `exec`, unless it is built in.
        return kind.__module__ == "__main__" or (module is None and not kind.__flags__ & _IMMUTABLE_TYPE)
    return origin_of(file) == Origin.USER


def parts_of(value: Any) -> list[Any] | None:
    """What a copy of `value` would copy in turn, or None if ranks share `value`."""
    kind = type(value)
    if kind in _PLAIN:
        return [*value, *value.values()] if kind is dict else list(value)
    if issubclass(kind, _SHARED):
        return None
    if issubclass(kind, torch.Tensor):
        return [value.grad if value.is_leaf else None, *vars(value).values()]
    if issubclass(kind, (np.ndarray, *_GENERATORS)) or kind in _MADE_AFRESH:
        return []
    if kind in (classmethod, staticmethod) and type(value.__func__) is CACHED_FUNCTION:
        return parts_of(value.__func__)
    if kind is CACHED_FUNCTION:
        code = getattr(value.__wrapped__, "__code__", None)
        return [value.__wrapped__] if code and origin_of(code.co_filename) == Origin.USER else None
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        attributes = {}
    if (
        issubclass(kind, _OWNED + _CONTAINERS)
        or is_users_class(kind)
        or dataclasses.is_dataclass(kind)
        or any(issubclass(type(attribute), _OWNED[:3]) for attribute in attributes.values())
    ):
        # The collector leaves out keys that are strings.
        return [*(dict.keys(value) if issubclass(kind, dict) else ()), *gc.get_referents(value)]
    return None


class Survey:
    """Everything that can be reached from one value without passing through something shared."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.copied: dict[int, Any] = {}
        self.shared: dict[int, Any] = {}
        self.owned: dict[int, Any] = {}
        """The tensors, modules, optimizers, arrays and generators among `copied`."""
        self.outline: dict[int, list[Any]] = {}
        """The parts of each copied value, except for those in `insides`."""
        self.insides: dict[int, list[Any]] = {}
        """The parts of what is owned, and of what that holds."""
        self.opaque: dict[int, Any] = {}
        """Copied values that can change although they have no parts."""
        self._flat: list[Any] = []
        outside: list[Any] = [root]
        inside: list[Any] = []
        self._visit(outside, inside, self.outline)
        self._visit(inside, inside, self.insides)
        for condition in [value for value in self.shared.values() if type(value) is threading.Condition]:
            # A shared condition's lock must stay shared too.
            if lock := self.copied.pop(id(vars(condition)["_lock"]), None):
                self.shared[id(lock)] = lock

    def _visit(self, pending: list[Any], inside: list[Any], found: dict[int, list[Any]]) -> None:
        copied, shared = self.copied, self.shared
        while pending:
            value = pending.pop()
            kind, key = type(value), id(value)
            if kind in _ATOMS or key in copied or key in shared:
                continue
            parts = parts_of(value)
            if parts is None:
                shared[key] = value
                continue
            copied[key] = value
            if kind not in _PLAIN and issubclass(kind, _OWNED):
                self.owned[key] = value
                self.insides[key] = parts
                inside += parts
                continue
            found[key] = parts
            if not _ATOMS.issuperset(map(type, parts)):
                pending += parts
            elif kind in (list, dict, set):
                self._flat.append(value)
            if kind in (bytearray, itertools.count):
                self.opaque[key] = value

    @property
    def is_mutable(self) -> bool:
        frozen = (tuple, frozenset, types.MethodType, functools.partial)
        return any(not isinstance(value, frozen) for value in self.copied.values())

    @property
    def largest_bytes(self) -> int:
        dense = (t for t in self.owned.values() if isinstance(t, torch.Tensor) and t.layout is torch.strided)
        return max((tensor.nbytes for tensor in dense), default=0)

    def copy(self, copies: dict[int, Any]) -> Any:
        """A copy of the root. `copies` maps ids to the copies that exist, and gains the new ones."""
        if id(self.root) in copies or not self.copied:
            return copies.get(id(self.root), self.root)
        known = {key: copies[key] for key in self.copied.keys() & copies.keys()}
        memo: dict[Any, Any] = {id(value): value.copy() for value in self._flat if id(value) not in known}
        memo |= self.shared | known
        memo["torch"] = copies.setdefault(0, {})  # Keeps views of one storage together.
        fresh = [value for key, value in self.copied.items() if key not in memo]
        for value in fresh:
            if (special := _special_copy(value, memo)) is not None:
                memo[id(value)] = special
        result = copy.deepcopy(self.root, memo)
        for value in fresh:
            if isinstance(value, torch.nn.Parameter) and id(value) in memo:
                memo[id(value)].grad = copy.deepcopy(value.grad, memo)
                vars(memo[id(value)]).update(copy.deepcopy(dict(vars(value)), memo))
        copies.update((key, memo[key]) for key in self.copied.keys() & memo.keys())
        return result


def _special_copy(value: Any, memo: dict[Any, Any]) -> Any:
    """For what `copy.deepcopy` refuses or would share."""
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        return copy.deepcopy(value.detach(), memo).requires_grad_()
    if type(value) in _LOCKS:
        return _LOCKS[type(value)]()
    if type(value) is itertools.count:  # It cannot be copied from Python 3.14, but it shows its arguments.
        return itertools.count(*ast.literal_eval(f"[{repr(value).removeprefix('count(')[:-1]}]"))
    if type(value) in (classmethod, staticmethod):
        return type(value)(_special_copy(value.__func__, memo))
    if type(value) is CACHED_FUNCTION:
        return functools.lru_cache(**value.cache_parameters())(value.__wrapped__)
    if type(value) is ThreadPoolExecutor:
        pool: Any = value
        initializer = (getattr(pool, "_initializer", None), getattr(pool, "_initargs", ()))
        return ThreadPoolExecutor(pool._max_workers, pool._thread_name_prefix, *initializer)
    return None
