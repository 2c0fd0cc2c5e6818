"""`input()` and `getpass()` on a rank."""

import builtins
import contextlib
import contextvars
import getpass
import select
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pgworld.notebook.front_end import label
from pgworld.notebook.output import RunOutput
from pgworld.patching import Patches
from pgworld.scheduler import current, holding_turn

_POLL_SECONDS = 0.05


def install(patches: Patches, output: RunOutput) -> None:
    context = contextvars.copy_context()

    def ask(outside: Callable[..., str], read: Callable[..., str], prompt: Any, **more: Any) -> str:
        strand = current()
        if strand is None:
            return outside(prompt, **more)
        output.flush(strand.owner.rank)
        with at_prompt():
            return context.copy().run(read, f"{label([strand.owner.rank])} {prompt}", **more)

    plain, secret = builtins.input, getpass.getpass
    read = partial(_read_line, sys.stdout) if isinstance(plain, type(len)) else plain
    patches.set(builtins, "input", lambda prompt="": ask(plain, read, prompt))
    patches.set(getpass, "getpass", lambda prompt="Password: ", **more: ask(secret, secret, prompt, **more))


@contextlib.contextmanager
def at_prompt() -> Iterator[None]:
    """The other ranks and the run's timeout hold still while a person thinks. An interrupt gets through."""
    strand = current()
    assert strand is not None
    before, strand.at_prompt = strand.at_prompt, True
    try:
        with holding_turn(interruptible=True):
            yield
    finally:
        strand.at_prompt = before


def _read_line(stdout: Any, prompt: str) -> str:
    """Python's own `input` would block where Ctrl-C cannot reach, since that goes to the main thread."""
    print(prompt, end="", file=stdout, flush=True)
    while sys.stdin.isatty() and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    if line := sys.stdin.readline():
        return line.removesuffix("\n")
    raise EOFError("EOF when reading a line")
