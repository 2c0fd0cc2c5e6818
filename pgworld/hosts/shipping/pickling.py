"""cloudpickle, taught about tensors and exceptions, and able to say what it could not pickle."""

import contextlib
import functools
import io
import marshal
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle
import torch

from pgworld.errors import UsageError
from pgworld.hosts.shipping import exceptions, tensors, wrappers

_DEEPEST = 12
_WIDEST = 1000


class Pickler(cloudpickle.Pickler):
    """`stand_ins` gives, by `id`, a recipe for each object that the other side already has."""

    def __init__(self, stand_ins: Mapping[int, Any] = types.MappingProxyType({})) -> None:
        self._file, self._stand_ins = io.BytesIO(), stand_ins
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if isinstance(value, BaseException):
            return exceptions.reduce(value, lambda part: part is value or _can_pickle(part, self._stand_ins))
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        if is_error and value.__module__ == "builtins" and not exceptions.is_builtin(value):
            return _counterpart, (value.__bases__[0], "builtins", value.__qualname__, pickle.dumps(Exception))
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would leave out the file's name.
        recipe = tensors.reduce(value)
        return super().reducer_override(value) if recipe is NotImplemented else recipe


class ResultPickler(Pickler):
    """For what leaves a rank."""

    def reducer_override(self, value: Any) -> Any:
        recipe = wrappers.reduce(value) if isinstance(value, torch.nn.Module) else NotImplemented
        return super().reducer_override(value) if recipe is NotImplemented else recipe


class PeerPickler(ResultPickler):
    """For processes that run the same script, and so each have their own version of its classes."""

    def reducer_override(self, value: Any) -> Any:
        recipe = super().reducer_override(value)
        if not isinstance(value, type) or recipe is NotImplemented or len(recipe) < 6:
            return recipe
        copy = Pickler().dumps(value) if _can_pickle(value, {}) else b""
        return _counterpart, (value.__bases__[0], value.__module__, value.__qualname__, copy)


def _counterpart(base: type, module: str, name: str, copy: bytes) -> type:
    kinds: list[type] = type.__subclasses__(base)[::-1]
    found = next((kind for kind in kinds if (kind.__module__, kind.__qualname__) == (module, name)), None)
    return found or pickle.loads(copy)


def _can_pickle(value: Any, stand_ins: Mapping[int, Any]) -> bool:
    try:
        Pickler(stand_ins).dumps(value)
    except Exception:
        return False
    return True


def refusal(value: Any, label: str, dumps: Callable[[Any], object], advice: str) -> UsageError:
    """For a value that `dumps` has failed on: follows its parts to the one that is at fault."""
    path, seen, reason = label, {id(value)}, _failure(dumps, value)
    for _ in range(_DEEPEST):
        for _, (step, part) in zip(range(_WIDEST), _parts(value, path)):
            if id(part) not in seen and (found := _failure(dumps, part)):
                path, value, reason = step, part, found
                seen.add(id(part))
                break
        else:
            break
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    return UsageError(f"{path} is a {kind}, which cannot be pickled ({reason}). {advice}")


def _failure(dumps: Callable[[Any], object], value: Any) -> str | None:
    try:
        dumps(value)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield f"{path} closes over {name}, and the variable {name}", cell.cell_contents
        names = value.__code__.co_varnames[: value.__code__.co_argcount]
        defaults = dict(zip(reversed(names), reversed(value.__defaults__ or ()))) | (
            value.__kwdefaults__ or {}
        )
        yield from ((f"{path} has a default for {name}, and {name}", part) for name, part in defaults.items())
    elif isinstance(value, types.MethodType):
        yield from ((f"{path} is a method, and its self", value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple | set):
        yield from ((f"{path}[{index}]", part) for index, part in enumerate(value))
    elif not type(value).__module__.startswith(("_io", "threading", "pgworld.")):
        yield from ((f"{path}.{name}", part) for name, part in getattr(value, "__dict__", {}).items())


class Remote:
    """Stands for the value of a cell's last line, when that cannot leave its rank. It shows as the value."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text
