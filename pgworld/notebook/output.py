"""The output of one run, on its way from the ranks to the cell."""

import contextvars
import re
import threading
import time
from collections.abc import Hashable

from pgworld.notebook.front_end import Display, Item, Terminal, Text, labelled
from pgworld.notebook.lines import Blocks, Lines
from pgworld.notebook.merging import Merger
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.scheduler import holding_turn

_TICK_SECONDS = 0.1
_DRAWING_SECONDS = 2.0
"""How much longer a picture waits for its like, which the next rank has yet to draw."""
_MOST_PROGRESS_LINES = 8
_BAR_TIMING = re.compile(r" \[[\d:]+(<[\d:?]+)?, +[\d.?]+ ?[^,\]]*/[^,\]]*")
"""tqdm's clock and rate, which alone do not make two ranks' bars different."""


class RunOutput:
    """Any thread may hand in output. A thread of this object's own shows it while the run goes on."""

    def __init__(self, front_end: Terminal, rank_count: int, in_order: bool = True) -> None:
        """Unless `in_order`, a rank's stdout and stderr overtake each other by chance, as two pipes do."""
        self._front_end = front_end
        merger: Merger[Item] = Merger(rank_count)
        self._mergers = {"stdout": merger, "stderr": merger if in_order else Merger(rank_count)}
        self._lines: dict[tuple[int, str], Lines] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._pump: threading.Thread | None = None
        # ipykernel reads from the context which cell a message belongs to.
        self._context = contextvars.copy_context()

    def write(self, rank: int, stream: str, text: str) -> None:
        now = time.monotonic()
        with self._lock:
            if (rank, stream) not in self._lines:
                self._lines[rank, stream] = Lines()
                self._start_pump()
            if finished := self._lines[rank, stream].write(text, now):
                self._pass_bars(rank, now, "stderr" if stream == "stdout" else "stdout")
                self._add_lines(rank, stream, finished, now)

    def add(self, rank: int, item: Item) -> None:
        now = time.monotonic()
        with holding_turn(), self._lock:
            self._start_pump()
            self._pass_bars(rank, now, "stdout", "stderr")
            drawn = isinstance(item, Display) and any(kind.startswith("image/") for kind in item.data)
            self._mergers["stdout"].add(rank, repr(item), item, now + drawn * _DRAWING_SECONDS)

    def flush(self, rank: int | None = None) -> None:
        """Show all whole lines now, and the unfinished ones of `rank`, or of every rank."""
        now = time.monotonic()
        with holding_turn(), self._lock:
            for (writer, stream), lines in sorted(self._lines.items()):
                taken = lines.take_all() if rank in (None, writer) else lines.take_passed()
                self._add_lines(writer, stream, taken, now)
            self._context.copy().run(self._show, None)

    def close(self) -> None:
        if self._pump is not None:
            self._closed.set()
            self._pump.join()
            self.flush()

    def _pass_bars(self, rank: int, now: float, *streams: str) -> None:
        """A bar that has ended comes before whatever the rank says next."""
        for stream in streams:
            if lines := self._lines.get((rank, stream)):
                self._add_lines(rank, stream, lines.take_passed(), now)

    def _add_lines(self, rank: int, stream: str, blocks: Blocks, now: float) -> None:
        for lines in blocks:
            self._mergers[stream].add(rank, (stream, _key("\n".join(lines))), Text(stream, lines), now)

    def _start_pump(self) -> None:
        if self._pump is None:
            self._pump = threading.Thread(
                target=self._context.run, args=(self._keep_showing,), name="pgworld output", daemon=True
            )
            self._pump.start()

    def _keep_showing(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                now = time.monotonic()
                for (rank, stream), lines in self._lines.items():
                    self._add_lines(rank, stream, lines.take_settled(now), now)
                self._show(now)

    def _show(self, now: float | None) -> None:
        for merger in dict.fromkeys(self._mergers.values()):
            for ranks, item in merger.release(now):
                self._front_end.show(ranks, item)
        self._front_end.flush()
        self._front_end.show_progress([] if now is None else self._progress(now))

    def _progress(self, now: float) -> list[str]:
        unfinished = (
            (rank, line) for (rank, _), lines in sorted(self._lines.items()) for line in lines.unfinished(now)
        )
        merged = group_ranks(unfinished, _key)
        shown = [labelled(ranks, [line]) for ranks, line in merged[:_MOST_PROGRESS_LINES]]
        if rest := [rank for ranks, _ in merged[_MOST_PROGRESS_LINES:] for rank in ranks]:
            shown.append(f"... and {format_ranks(rest)}")
        return shown


def _key(text: str) -> Hashable:
    return _BAR_TIMING.sub("", text)
