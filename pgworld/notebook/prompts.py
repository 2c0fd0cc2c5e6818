"""`input()` and `getpass()` on a rank."""

import builtins
import contextvars
import getpass
import inspect
import select
import sys
from functools import partial
from typing import Any

from pgworld.notebook.front_end import label
from pgworld.notebook.output import RunOutput
from pgworld.patching import Patches
from pgworld.scheduler import at_prompt, current

_POLL_SECONDS = 0.05


class Prompts:
    """Made on the shell's thread before a run, when `input` is the front end's."""

    def __init__(self, output: RunOutput) -> None:
        self._output, self._context = output, contextvars.copy_context()
        self._input, self._getpass = builtins.input, getpass.getpass
        self._read = partial(_read_line, sys.stdout) if inspect.isbuiltin(self._input) else self._input

    def install(self, patches: Patches) -> None:
        """For ranks that are threads."""
        patches.set(builtins, "input", lambda prompt="": self._route(prompt, False))
        patches.set(getpass, "getpass", lambda prompt="Password: ", **_: self._route(prompt, True))

    def _route(self, prompt: Any, secret: bool) -> str:
        if (strand := current()) is None:
            return self._getpass(prompt) if secret else self._input(prompt)
        with at_prompt():
            return self.ask(strand.owner.rank, prompt, secret)

    def ask(self, rank: int, prompt: Any, secret: bool) -> str:
        self._output.flush(rank)
        return self._context.copy().run(self._getpass if secret else self._read, f"{label([rank])} {prompt}")


def _read_line(stdout: Any, prompt: str) -> str:
    """Python's own `input` would block where Ctrl-C cannot reach, since that goes to the main thread."""
    print(prompt, end="", file=stdout, flush=True)
    while sys.stdin.isatty() and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    if line := sys.stdin.readline():
        return line.removesuffix("\n")
    raise EOFError("EOF when reading a line")
