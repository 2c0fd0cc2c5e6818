"""The `world` of a notebook."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from IPython.display import display
from IPython.utils.capture import capture_output

from pgworld.notebook import figures
from pgworld.notebook.front_end import Clear, Display, Item, front_end_of
from pgworld.notebook.output import RunOutput
from pgworld.notebook.prompts import Prompts
from pgworld.notebook.relay import Receiver
from pgworld.patching import Patches
from pgworld.per_rank import PerRank
from pgworld.rank_sets import Ranks
from pgworld.reprs import without_waiting
from pgworld.scheduler import at_prompt, current
from pgworld.world import World

_RELAY = "__import__('pgworld.notebook.relay').notebook.relay"
_CELL_VARIABLES = ("parent_header", "shell_parent", "shell_parent_ident")


class NotebookWorld(World):
    """Its ranks read the notebook's names, and their output goes to whichever cell is running."""

    def __init__(
        self,
        shell: Any,
        on_error: Callable[[BaseException, "NotebookWorld"], None],
        world_size: int,
        **options: Any,
    ) -> None:
        self._shell, self._on_error = shell, on_error
        # Ranks copy the context. With ipykernel's part of it, they would speak for this cell for ever.
        context = contextvars.Context()
        for variable, value in contextvars.copy_context().items():
            if variable.name not in _CELL_VARIABLES:
                context.run(variable.set, value)
        context.run(super().__init__, world_size, namespace=shell.user_ns, **options)
        self._ranks_with_figures: set[int] = set()
        try:
            self._equip_processes()
        except BaseException:
            self.close()
            raise

    @property
    def on_threads(self) -> bool:
        return self.options.host == "threads"

    def _equip_processes(self) -> None:
        self._needs_equipping = False
        if not self.on_threads:
            drawing = super().exec(
                f"{_RELAY}.set_up_rank({list(self._shell.display_formatter.active_types)})"
            )
            self._ranks_with_figures.update(itertools.compress(drawing.ranks, drawing))

    def close(self) -> None:
        if self.options.host_name == "ipyparallel":  # Its engines live on.
            with contextlib.suppress(Exception):  # They may have gone, or this world may be closed.
                super().exec(f"{_RELAY}.restore_rank()")
        super().close()

    def run_on(
        self, ranks: Ranks | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> PerRank[Any]:
        with self._showing_output(ranks := self.choose_ranks(ranks)):
            return super().run_on(ranks, function, *args, **kwargs)

    def exec(self, source: str, *, ranks: Ranks | None = None, filename: str | None = None) -> PerRank[Any]:
        with self._showing_output(ranks := self.choose_ranks(ranks)), self._hiding_results():
            return super().exec(source, ranks=ranks, filename=filename)

    def display(self, values: PerRank[Any]) -> None:
        """Show each value as if its rank had called `display` on it."""
        with contextlib.closing(RunOutput(front_end_of(self._shell), len(values))) as output:
            for rank, value in zip(values.ranks, values):
                with capture_output(stdout=False, stderr=False) as captured, without_waiting():
                    display(*[value] * (value is not None))
                for shown in captured.outputs:
                    output.add(rank, Display(shown.data, shown.metadata))

    def debug(self, rank: int, open_debugger: Callable[[], object]) -> None:
        context = contextvars.copy_context()

        def converse() -> None:
            with at_prompt():
                context.run(open_debugger)

        print(f"On rank {rank}:", flush=True)
        self._run_unseen([rank], converse)

    def _run_unseen(self, ranks: list[int], function: Callable[[], object]) -> None:
        """A run of the notebook's own, after which the user's last one can still be looked into."""
        last = self.failures, self.failed_rank
        try:
            super().run_on(ranks, function)
        finally:
            self.failures, self.failed_rank = last

    @contextlib.contextmanager
    def _hiding_results(self) -> Iterator[None]:
        """Or `for _ in ...` would copy the last cell's result for each rank, and `globals()` all of them."""
        variables, history = self._shell.user_ns, self._shell.history_manager.output_hist
        names = [
            name
            for name, value in self._shell.user_ns_hidden.items()
            if (isinstance(value, PerRank) or value is history) and variables.get(name) is value
        ]
        hidden = {name: variables.pop(name) for name in names}
        try:
            yield
        finally:
            variables.update(hidden)

    @contextlib.contextmanager
    def _showing_output(self, ranks: list[int]) -> Iterator[None]:
        if self.output is not None or self.closed or current():  # The user's own sink, or a call to refuse.
            yield
            return
        output, patches = RunOutput(front_end_of(self._shell), len(ranks), self.on_threads), Patches()
        if self._needs_equipping:
            self._equip_processes()
        try:
            patches.on_undo(output.close)
            self._connect(output, patches)
            try:
                yield
            except BaseException as error:
                self._on_error(error, self)
                self._needs_equipping = True  # A rank's process may be started afresh.
                if self.on_threads:  # Processes may need seconds before they run again.
                    self._show_figures(ranks)
                raise
            self._show_figures(ranks)
        finally:
            patches.undo()

    def _connect(self, output: RunOutput, patches: Patches) -> None:
        prompts, publisher = Prompts(output), self._shell.display_pub
        if not self.on_threads:
            patches.on_undo(partial(figures.close_all_but, figures.open_here()))
            patches.set(self, "output", Receiver(output, prompts.ask, self._ranks_with_figures.add))
            return
        patches.set(self, "output", output.write)
        # Ranks that take turns inside `%%capture` would not put this back in the right order.
        patches.on_undo(partial(setattr, self._shell, "display_pub", publisher))
        _divert(patches, publisher, "publish", Display.of, output)
        _divert(patches, publisher, "clear_output", Clear, output)
        prompts.install(patches)

    def _show_figures(self, ranks: list[int]) -> None:
        if figures.any_open() if self.on_threads else self._ranks_with_figures:
            self._run_unseen(ranks, figures.show_open)


def _divert(
    patches: Patches, publisher: Any, name: str, read: Callable[..., Item], output: RunOutput
) -> None:
    original = getattr(publisher, name)

    def diverted(*args: Any, **kwargs: Any) -> None:
        if strand := current():
            output.add(strand.owner.rank, read(*args, **kwargs))
        else:
            original(*args, **kwargs)

    patches.set(publisher, name, diverted)
