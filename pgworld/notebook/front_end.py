"""Puts labelled output in front of the user: in a notebook's cell, or on a terminal."""

import html
import shutil
import sys
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from pgworld.rank_sets import format_ranks


class Text(NamedTuple):
    stream: str
    lines: Sequence[str]


class Display(NamedTuple):
    data: dict[str, Any]
    metadata: dict[str, Any] | None = None
    transient: dict[str, Any] | None = None
    update: bool = False

    @classmethod
    def of(cls, data: Any, metadata: Any = None, *_: Any, transient: Any = None, **more: Any) -> "Display":
        """From the arguments of a display publisher's `publish`."""
        return cls(data, metadata, transient, more.get("update", False))


class Clear(NamedTuple):
    wait: bool = False


Item = Text | Display | Clear


def label(ranks: Sequence[int]) -> str:
    return f"[{format_ranks(ranks)}]"


def labelled(ranks: Sequence[int], lines: Sequence[str]) -> str:
    prefix = label(ranks)
    return "\n".join(f"{prefix} {line}" for line in lines)


class Terminal:
    """Made on the shell's thread before a run, because `sys.stdout` changes with the rank that is running."""

    def __init__(self, shell: Any) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._stream = "stdout"
        self._unwritten: list[str] = []
        self._progress = ""

    def show(self, ranks: Sequence[int], item: Item) -> None:
        if isinstance(item, Text):
            self.write(item.stream, labelled(ranks, item.lines) + "\n")
        elif isinstance(item, Display) and "text/plain" in item.data:
            self.show(ranks, Text("stdout", item.data["text/plain"].split("\n")))

    def write(self, stream: str, text: str) -> None:
        if stream != self._stream:
            self.flush()
        self._stream = stream
        self._unwritten.append(text)

    def flush(self) -> None:
        if self._unwritten:
            self._make_room()
            text, self._unwritten = "".join(self._unwritten), []
            self._streams[self._stream].write(text)
            self._streams[self._stream].flush()

    def _make_room(self) -> None:
        self.show_progress([])

    def show_progress(self, lines: list[str]) -> None:
        """Show lines that will change, in place of the last such lines."""
        text, stream = "".join(lines[:1]), self._streams["stderr"]
        if text != self._progress and stream.isatty():
            self._progress = text
            stream.write(f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}")
            stream.flush()


class Notebook(Terminal):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._publish, self._clear = shell.display_pub.publish, shell.display_pub.clear_output
        self._progress_id: str | None = None

    def show(self, ranks: Sequence[int], item: Item) -> None:
        if isinstance(item, Text):
            super().show(ranks, item)
        elif isinstance(item, Clear):
            self.flush()
            self._clear(item.wait)
            self._progress, self._progress_id = "", None
        else:
            self._display(ranks, item)

    def _display(self, ranks: Sequence[int], item: Display) -> None:
        data = dict(item.data)
        if "text/plain" in data:
            data["text/plain"] = labelled(ranks, data["text/plain"].split("\n"))
        if "text/html" in data and data.keys() <= {"text/plain", "text/html"}:
            data["text/html"] = f"<pre style='margin:0'>{html.escape(label(ranks))}</pre>{data['text/html']}"
        elif data.keys() - {"text/plain"} and not item.update:
            self.write("stdout", label(ranks) + "\n")  # A picture or a widget has no room for a label.
        self.flush()
        self._publish(data, item.metadata, transient=item.transient, update=item.update)

    def _make_room(self) -> None:
        """Progress has a display of its own."""

    def show_progress(self, lines: list[str]) -> None:
        text = "\n".join(lines)
        if text != self._progress:
            self._progress, update = text, self._progress_id is not None
            self._progress_id = self._progress_id or uuid.uuid4().hex
            data = {"text/plain": text} if text else {}
            self._publish(data, {}, transient={"display_id": self._progress_id}, update=update)


def front_end_of(shell: Any) -> Terminal:
    return Notebook(shell) if hasattr(shell, "kernel") else Terminal(shell)
