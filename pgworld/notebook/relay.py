"""Carries displays and prompts from a rank in another process, as marked lines in its stdout."""

import base64
import builtins
import contextlib
import getpass
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from pgworld.notebook.front_end import Clear, Display
from pgworld.notebook.output import RunOutput
from pgworld.patching import Patches

_MARK = "\0pgworld\0"
_STARTS_A_PRINT = re.compile(r"(?<=\n)(?![\s)\]}])")
"""A pipe forgets where one `print` ended. The later lines of a tensor or a traceback are indented."""


# In the rank's process.

_patches = Patches()
_stdout = sys.stdout
"""As it was before the rank's code could redirect it."""


def _send(*message: Any) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    text = json.dumps(message, default=lambda data: base64.b64encode(data).decode())
    print(_MARK + text, file=_stdout, flush=True)


class _Shell(InteractiveShell):
    """Serves `display`, magics and `!` commands. It runs no cells."""

    def init_sys_modules(self) -> None:
        """`__main__` stays the rank's."""

    def enable_gui(self, gui: Any = None) -> None:
        """There are no windows."""


def _ask(prompt: Any, secret: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := os.path.join(folder, "answer"))
        with open(path, "r+b", buffering=0) as answers:
            _send("ask", str(prompt), secret, path)
            answer = json.loads(answers.readline())
    if answer is None:
        raise EOFError("EOF when reading a line")
    return answer


def set_up_rank(formats: list[str]) -> bool:
    """To be called from the rank's namespace. Returns whether the rank has used pyplot."""
    global _stdout
    restore_rank()
    _stdout = sys.stdout
    if not InteractiveShell.initialized():  # An ipyparallel engine has one.
        _make_shell(sys._getframe(1).f_globals, formats)
    shell: Any = InteractiveShell.instance()
    register = shell.events.register

    def note_figures(event: str, callback: Callable[..., Any]) -> None:
        register(event, callback)
        _send("figures")  # matplotlib asks to be called after each cell.

    _patches.set(shell.events, "register", note_figures)
    _patches.set(shell.display_pub, "publish", lambda *a, **k: _send("display", *Display.of(*a, **k)))
    _patches.set(shell.display_pub, "clear_output", lambda wait=False: _send("clear", wait))
    return "matplotlib.pyplot" in sys.modules


def restore_rank() -> None:
    _patches.undo()


def _make_shell(variables: dict[str, Any], formats: list[str]) -> None:
    config = Config({"HistoryManager": {"enabled": False}, "DisplayFormatter": {"active_types": formats}})
    shell: Any = _Shell.instance(config=config)
    shell.user_module, shell.user_ns = shell.prepare_user_module(user_ns=variables)
    variables.pop("__builtin__", None)
    vars(builtins).update(get_ipython=lambda: shell, input=lambda prompt="": _ask(prompt, False))
    vars(getpass).update(getpass=lambda prompt="Password: ", **_: _ask(prompt, True))


# In the notebook's process.


class Receiver:
    """A sink for one run. `ask` is given a rank, its prompt, and whether the answer is secret."""

    def __init__(
        self, output: RunOutput, ask: Callable[[int, str, bool], str], on_figures: Callable[[int], None]
    ) -> None:
        self._output, self._ask, self._on_figures = output, ask, on_figures
        self._held: dict[int, list[str]] = {}
        self._interrupted = False

    def __call__(self, rank: int, stream: str, text: str) -> None:
        for piece in filter(None, _STARTS_A_PRINT.split(text)):
            if stream == "stdout":
                self._read(rank, piece)
            else:
                self._output.write(rank, stream, piece)

    def _read(self, rank: int, text: str) -> None:
        while text:
            if rank not in self._held:
                plain, nul, text = text.partition("\0")
                self._output.write(rank, "stdout", plain)
                if not nul:
                    return
                self._held[rank] = [nul]
            part, newline, text = text.partition("\n")
            self._held[rank].append(part)
            if newline:
                plain, mark, message = "".join(self._held.pop(rank)).partition(_MARK)
                self._output.write(rank, "stdout", plain if mark else plain + newline)
                if mark:
                    self._handle(rank, *json.loads(message))

    def _handle(self, rank: int, kind: str, *details: Any) -> None:
        if kind == "ask":
            self._answer(rank, *details)
        elif kind == "figures":
            self._on_figures(rank)
        else:
            self._output.add(rank, Display(*details) if kind == "display" else Clear(*details))

    def _answer(self, rank: int, prompt: str, secret: bool, path: str) -> None:
        if self._interrupted or not os.path.exists(path):  # The rank is no longer waiting.
            return
        answer, self._interrupted = None, True
        with contextlib.suppress(EOFError, NotImplementedError):  # A front end may take no input.
            answer = self._ask(rank, prompt, secret)
        self._interrupted = False
        with contextlib.suppress(FileNotFoundError), open(path, "r+b", buffering=0) as answers:
            answers.write(json.dumps(answer).encode() + b"\n")
