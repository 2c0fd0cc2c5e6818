"""Tells the user's code from installed code, and finds the user's line in a stack."""

import enum
import functools
import importlib.util
import linecache
import os
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple


class Origin(enum.IntEnum):
    USER = 0
    INSTALLED = 1
    FRAMEWORK = 2
    """torch, the standard library, and code that they generate."""
    PGWORLD = 3


@functools.cache
def _roots() -> list[tuple[str, Origin]]:
    here = os.path.dirname(__file__)
    # The demo is a program that uses pgworld, so reports and tracebacks show its lines.
    roots = [(os.path.join(here, "demo"), Origin.INSTALLED), (here, Origin.PGWORLD)]
    for name, origin in (("pgworld_backends", Origin.PGWORLD), ("torch", Origin.FRAMEWORK)):
        spec = importlib.util.find_spec(name)
        roots += [(path, origin) for path in (spec and spec.submodule_search_locations) or ()]
    return [(os.path.join(path, ""), origin) for path, origin in roots]


@functools.cache
def origin_of(filename: str) -> Origin:
    for root, origin in _roots():
        if filename.startswith(root):
            return origin
    if {"site-packages", "dist-packages"} & set(filename.split(os.sep)):
        return Origin.INSTALLED
    generated = filename.startswith(("<frozen ", "<eval_with_key>")) or "torchinductor_" in filename
    if generated or filename.startswith(os.path.join(os.path.dirname(os.__file__), "")):
        return Origin.FRAMEWORK
    return Origin.USER


def ipython_shell() -> Any:
    """The one that is running, or None. This never imports IPython."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


class Site(NamedTuple):
    """A place in the user's code, and the library calls that led from it to here, innermost first."""

    code: CodeType | None
    line: int
    through: tuple[CodeType, ...]

    @property
    def file(self) -> str | None:
        return self.code.co_filename if self.code else None

    @property
    def place(self) -> str:
        """`train.py:31`, or `Cell In[3]:2` in IPython."""
        if self.file is None:
            return ""
        shell = ipython_shell()
        cell = shell and getattr(shell.compile, "format_code_name", lambda _: None)(self.file)
        return f"{' '.join(cell) if cell else os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        linecache.checkcache(self.file or "")
        return linecache.getline(self.file or "", self.line).strip()

    def passes(self, function: str, path: str = "") -> bool:
        """Whether the call went through `function`, in a file whose path contains `path`."""
        return any(code.co_name == function and path in code.co_filename for code in self.through)


_new_tuple = tuple.__new__


def find_site(frame: FrameType | None) -> Site:
    """The innermost frame of the user's, or failing that of any package but torch."""
    through: list[CodeType] = []
    fallback = None
    while frame is not None:
        code = frame.f_code
        origin = origin_of(code.co_filename)
        if origin < 2:
            site = _new_tuple(Site, (code, frame.f_lineno, tuple(through)))
            if not origin:
                return site
            fallback = fallback or site
        through.append(code)
        frame = frame.f_back
    return fallback or Site(None, 0, tuple(through))


def format_stack(frame: FrameType | None, most: int = 8) -> str:
    """The innermost `most` frames that are not pgworld's or the thread machinery's, and all of the user's."""
    frames = [
        entry
        for entry in (traceback.extract_stack(frame) if frame else [])
        if origin_of(entry.filename) != Origin.PGWORLD and os.path.basename(entry.filename) != "threading.py"
    ]
    kept = [entry for entry in frames[:-most] if origin_of(entry.filename) == Origin.USER][-most:]
    return "".join(traceback.format_list(kept + frames[-most:]))
