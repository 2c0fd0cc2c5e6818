"""Writes ranks' output a whole line at a time, with the rank in front."""

import re
import sys
import threading
from collections.abc import Container

from pgworld.scheduler import current

# A carriage return starts a progress bar's next line, so it ends one too.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")


class PrefixedOutput:
    def __init__(self, shown: Container[int]) -> None:
        self._shown = shown
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._unfinished: dict[tuple[int, str], str] = {}
        self._lock = threading.RLock()

    def __call__(self, rank: int, name: str, text: str) -> None:
        strand = current()
        with self._lock:
            if strand is not None and strand.at_prompt:
                self._write(name, text)
            elif rank in self._shown:
                text = self._unfinished.pop((rank, name), "") + text
                end = max(text.rfind("\n"), text.rfind("\r")) + 1
                self._unfinished[rank, name] = text[end:]
                if end:
                    lines = _LINE.findall(text, 0, end)
                    self._write(
                        name, "".join(line if line == "\r" else f"[rank{rank}]: {line}" for line in lines)
                    )

    def finish(self) -> None:
        for (rank, name), text in sorted(self._unfinished.items()):
            if text:
                self(rank, name, "\n")

    def _write(self, name: str, text: str) -> None:
        self._streams[name].write(text)
        self._streams[name].flush()
