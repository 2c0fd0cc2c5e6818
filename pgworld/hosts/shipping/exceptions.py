"""Pickles an exception with its type, attributes, causes and traceback."""

import ast
import builtins
import contextlib
import pickle
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

Place = tuple[str, str, int, int, int | None, int | None, int | None]
"""A frame's file, its function's name and line, and its first and last line and column."""
_UNDEFINED = "<undefined>"


def reduce(error: BaseException, can_pickle: Callable[[Any], bool]) -> Any:
    """Unpickling calls `type(error)(*error.args)`, which many classes do not expect, so this does not."""
    kind = next(kind for kind in type(error).__mro__ if can_pickle(kind))
    builtin: Any = next(base for base in kind.__mro__ if is_builtin(base))
    _, arguments, *rest = builtin.__reduce__(error)
    attributes = vars(error) | (rest[0] if rest else {})
    if not isinstance(error, BaseExceptionGroup):
        arguments = tuple(value if can_pickle(value) else repr(value) for value in arguments)
    else:
        arguments = (error.message, error.exceptions)
    attributes = {name: value if can_pickle(value) else repr(value) for name, value in attributes.items()}
    links = (error.__cause__, error.__context__, error.__suppress_context__)
    return _make, (kind, builtin, arguments), (attributes, links, places_of(error)), None, None, _finish


def is_builtin(kind: type) -> bool:
    """Some classes only claim to be, such as those of `pytest.skip` and `pytest.fail`."""
    return getattr(builtins, kind.__name__, None) is kind


def places_of(error: BaseException) -> list[Place]:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [
        (at.filename, at.name, code.co_firstlineno, at.lineno or 1, at.end_lineno, at.colno, at.end_colno)
        for code, at in zip(codes, traceback.extract_tb(error.__traceback__, len(codes)))
    ]


def _make(kind: Any, builtin: Any, arguments: tuple[Any, ...]) -> BaseException:
    try:
        error = builtin.__new__(kind, *arguments)
    except TypeError:  # A class written in C, with a layout of its own.
        return kind(*arguments)
    builtin.__init__(error, *arguments)
    return error


def _finish(error: BaseException, state: Any) -> None:
    attributes, links, places = state
    names = ("__cause__", "__context__", "__suppress_context__", "__traceback__")
    for name, value in (*attributes.items(), *zip(names, (*links, make_traceback(places)))):
        with contextlib.suppress(AttributeError, pickle.PickleError):
            object.__setattr__(error, name, value)


def make_traceback(places: list[Place]) -> TracebackType | None:
    """Real frames at these places, so that Python, IPython and pytest show them as they would any others."""
    entry = None
    for file, function, defined_at, line, last_line, column, last_column in reversed(places):
        span = {
            "lineno": line,
            "end_lineno": last_line or line,
            "col_offset": -1 if column is None else column,
            "end_col_offset": -1 if column is None or last_column is None else last_column,
        }
        tree: Any = ast.parse("lambda: 0", mode="eval")
        tree.body.lineno = tree.body.end_lineno = defined_at
        tree.body.body = ast.Name(_UNDEFINED, ast.Load(), **span)
        stand_in = eval(compile(tree, file, "eval"), {"__file__": file})
        stand_in.__code__ = stand_in.__code__.replace(co_name=function, co_qualname=function)
        try:
            stand_in()
        except NameError as error:
            made: Any = error.__traceback__
            entry = TracebackType(entry, made.tb_next.tb_frame, made.tb_next.tb_lasti, line)
    return entry
