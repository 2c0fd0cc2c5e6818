"""The magics themselves. Their docstrings are what `?` shows."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import IPython.core.error
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from pgworld.errors import BackendUnavailableError, UnsupportedError, UsageError
from pgworld.notebook import arguments
from pgworld.notebook.automatic import Automatic
from pgworld.notebook.cells import run_cell
from pgworld.notebook.completion import complete
from pgworld.notebook.tracebacks import Tracebacks
from pgworld.notebook.world import NotebookWorld
from pgworld.options import Options
from pgworld.patching import Patches
from pgworld.per_rank import NOT_REAL, PerRank
from pgworld.rank_sets import format_ranks
from pgworld.scheduler import current

_MOST_NAMES = 30
_NO_WORLD = "no world is running. Start one with `%world 4`."


@magics_class
class WorldMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._world: NotebookWorld | None = None
        self._patches = Patches()
        self._tracebacks = Tracebacks(shell, self._patches)
        self._automatic = Automatic(shell, self._running_world)
        shell.Completer.custom_matchers.append(self._complete)
        self._patches.on_undo(partial(shell.Completer.custom_matchers.remove, self._complete))

    @line_magic
    def world(self, line: str) -> None:
        """Start, replace, describe or stop the notebook's ranks of torch.distributed.

        ::

            %world 4                  start four ranks, in place of any that are running
            %world 4 --backend gloo   the same, with options
            %world                    describe the world that is running
            %world stop               end it

        `%%ranks` then runs a cell on every rank. Plain cells get the variable `world`:
        `world["x"]` is every rank's `x`, and `world.trace` is what they have communicated.
        """
        line = arguments.without_comment(line)
        with _briefly():
            if line.lower() in ("", "status"):
                print(self._status())
            elif line.lower() in ("-h", "--help", "help"):
                print(WorldMagics.world.__doc__)
            elif line.lower() in ("stop", "close"):
                print("Stopped the world." if self._running_world() else "No world is running.")
                self._stop()
            else:
                self._start(*arguments.read_world(line, self.shell.user_ns))

    world.__doc__ = f"{inspect.cleandoc(world.__doc__ or '')}\n\n{arguments.describe_world_flags()}"

    @cell_magic
    def ranks(self, line: str, cell: str) -> PerRank[Any] | None:
        """Run this cell on every rank of the world that `%world` started, or on some of them.

        ::

            %%ranks          every rank
            %%ranks 1        one rank
            %%ranks 0,2      a list, also written [0, 2]
            %%ranks 0-2      a range, with both ends
            %%ranks ::2      a slice

        Ranks start with `rank`, `world_size`, `torch` and `dist`, and keep their variables from cell
        to cell. A name that a rank has not set comes from the notebook; tensors, modules and
        optimizers arrive as the rank's own copy. The last expression is shown for each rank.
        After an error, `%debug` opens the failing rank's frame.
        """
        return self.run(line, cell, header=f"# %%ranks {line}".rstrip() + "\n")

    @line_magic
    def autoranks(self, line: str) -> None:
        """Run every cell on the ranks, as if it began with `%%ranks`, until this is switched off.

        ::

            %autoranks       switch on if it is off, and off if it is on
            %autoranks on
            %autoranks 0,2   switch on, for these ranks only
            %autoranks off

        Cells of other cell magics, and those that steer the world or the shell (`%world`, `%debug`,
        `%pip` and the like), still run in the notebook. `%world stop` switches it off.
        """
        word = arguments.without_comment(line).lower()
        with _briefly():
            if word in ("off", "stop", "false") or (not word and self._automatic.targets is not None):
                self._automatic.switch(None)
                print("%autoranks is off: cells run in the notebook.")
            else:
                targets = "" if word in ("on", "true") else word
                ranks = self.choose_ranks(targets)
                self._automatic.switch(targets)
                print(f"%autoranks is on: cells run on {format_ranks(ranks)} until `%autoranks off`.")

    def run(self, targets: str, cell: str, header: str = "") -> PerRank[Any] | None:
        with _briefly():
            ranks = self.choose_ranks(targets)
        assert self._world is not None
        try:
            return run_cell(self.shell, self._world, cell, ranks, header)
        except BaseException:
            self._tracebacks.leave_out_callers()
            raise

    def remove(self) -> None:
        self._stop()
        self._patches.undo()
        for kind, table in self.magics.items():
            for name in table:
                self.shell.magics_manager.magics[kind].pop(name, None)

    def _running_world(self) -> NotebookWorld | None:
        return None if self._world is None or self._world.closed else self._world

    def _complete(self, text: str) -> list[str]:
        return complete(self._running_world(), text)

    def choose_ranks(self, targets: str) -> list[int]:
        world = self._running_world()
        if world is None:
            raise UsageError(_NO_WORLD)
        return world.choose_ranks(arguments.read_targets(targets, world.size))

    def _start(self, size: int, options: dict[str, Any]) -> None:
        if Options.parse(size, **options).host_name == "ipyparallel":
            self._close()  # The running world may be on the same engines.
        # In this order, a world that cannot start does not cost the running one.
        world = NotebookWorld(self.shell, self._tracebacks.expect, size, **options)
        self.shell.push({"world": world})
        try:
            self._close()
        finally:
            self._world = world
        print(_describe(world))

    def _stop(self) -> None:
        self._automatic.switch(None)
        self._close()

    def _close(self) -> None:
        world, self._world = self._world, None
        self._tracebacks.forget()
        if world is not None:
            world.close()

    def _status(self) -> str:
        world = self._running_world()
        if world is None:
            return _NO_WORLD.replace("no", "No", 1)
        names = [name for name in world.names() if not name.startswith("_")]
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        automatic = "off" if self._automatic.targets is None else "on"
        variables = ", ".join(names[:_MOST_NAMES]) + more
        return f"{_describe(world)}\nVariables: {variables}\n%autoranks is {automatic}."


def _describe(world: NotebookWorld) -> str:
    options, usual = world.options, Options(world.size)
    facts = [f"backend {options.backend_name}", f"host {options.host_name}", f"device {options.device}"]
    for name in ("seed", "schedule", "strict", "timeout", "threads"):
        if (value := getattr(options, name)) != getattr(usual, name):
            facts.append(name if value is True else f"{name} {value}")
    if options.ranks is not None:
        facts.append(f"running {format_ranks(options.ranks)}")
    headline = f"A world of {world.size} rank{'s' * (world.size > 1)}: {', '.join(facts)}"
    return headline if options.real_values else f"{headline}\n{NOT_REAL}"


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """IPython shows its own `UsageError` as one line, without a traceback."""
    try:
        if current():
            raise UsageError(
                "%world, %%ranks and %autoranks cannot run on a rank; give them a cell of their own."
            )
        yield
    except (UsageError, BackendUnavailableError, UnsupportedError) as error:
        raise IPython.core.error.UsageError(str(error)) from None
