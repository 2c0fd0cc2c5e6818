"""What hosts have in common whose caller is no rank, and so can watch over them all."""

import abc
import collections
import math
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from pgworld.errors import RunTimeoutError
from pgworld.hosts.base import Sink
from pgworld.hosts.remote import Order, RemoteHost
from pgworld.hosts.shipping.pickling import Pickler
from pgworld.options import Options

_TICK = 0.05
_PATIENCE = 1.5
"""How long a run that has failed waits for ranks to unwind. The next order waits for the rest."""
_LAST_PATIENCE = 5.0


class SupervisedHost(RemoteHost):
    """A subclass reports what happens through `_answered`, `_lost` and `_wrote`, from any thread."""

    def __init__(self, options: Options, namespace: dict[str, Any] | None) -> None:
        super().__init__(options, namespace, range(options.world_size))
        self._news = threading.Event()
        self._busy: set[int] = set()
        self._arrived: dict[int, bytes | BaseException] = {}
        self._gone: dict[int, BaseException] = {}
        self._reported: set[int] = set()
        self._troubled = False
        self._output: collections.deque[tuple[int, str, str]] = collections.deque()
        self._unfinished_lines: dict[tuple[int, str], str] = {}

    @abc.abstractmethod
    def _send(self, messages: dict[int, bytes]) -> None: ...

    @abc.abstractmethod
    def _signal(self, ranks: Iterable[int]) -> None:
        """Send `STOP_SIGNAL` to these ranks' processes."""

    def _look(self) -> None:
        """Called at each tick, for what has to be polled."""

    def _answered(self, rank: int, answer: bytes | BaseException, trouble: bool) -> None:
        self._arrived[rank] = answer
        self._troubled |= trouble
        self._busy.discard(rank)
        self._news.set()

    def _lost(self, rank: int, error: BaseException) -> None:
        self._gone[rank], self._connected = error, False
        self._busy.discard(rank)
        self._news.set()

    def _wrote(self, rank: int, stream: str, text: str) -> None:
        self._output.append((rank, stream, text))
        self._news.set()

    def _exchange(
        self, orders: dict[int, Order], sink: Sink | None = None
    ) -> tuple[dict[int, bytes | BaseException], BaseException | None]:
        distinct = {id(order): order for order in orders.values()}
        pickled = {key: Pickler().dumps(order) for key, order in distinct.items()}
        timeout = self.options.timeout if next(iter(distinct.values()))[0] == "run" else None
        # Ranks keep the time themselves. This is for one that cannot, because it never lets go of the GIL.
        overdue = time.monotonic() + (timeout or math.inf) + _PATIENCE / 2
        cause: BaseException | None = None
        give_up = math.inf
        self._arrived, self._troubled = {}, False
        self._busy.update(orders.keys() - self._gone.keys())
        self._send({rank: pickled[id(order)] for rank, order in orders.items()})
        while self._busy and time.monotonic() < give_up:
            try:
                if cause is None and time.monotonic() > overdue:
                    cause = RunTimeoutError("")
                if cause or self._gone or self._troubled:
                    give_up = min(give_up, time.monotonic() + _PATIENCE)
                if cause or self._gone:
                    self._signal(self._busy.copy())
                self._pause(sink)
            except KeyboardInterrupt as interrupt:
                give_up = 0 if isinstance(cause, KeyboardInterrupt) else give_up
                cause = interrupt
        self._pass_output(sink, all_of_it=True)
        gone = {rank: self._gone[rank] for rank in orders if rank in self._gone}
        self._reported |= gone.keys()
        return self._arrived | gone, cause

    def _pause(self, sink: Sink | None) -> None:
        self._news.wait(_TICK)
        self._news.clear()
        self._look()
        self._pass_output(sink)

    def _stop_stragglers(self) -> set[int]:
        """Wait for ranks that are still in an earlier run. Returns those that will not leave it."""
        give_up = time.monotonic() + _LAST_PATIENCE
        while self._busy and time.monotonic() < give_up:
            self._signal(self._busy.copy())
            self._pause(None)
        return self._busy.copy()

    def _pass_output(self, sink: Sink | None, all_of_it: bool = False) -> None:
        """Without a sink, only whole lines are written, so that those of different ranks do not mix."""
        for _ in range(len(self._output)):
            rank, stream, text = self._output.popleft()
            if sink is not None:
                sink(rank, stream, text)
                continue
            text = self._unfinished_lines.pop((rank, stream), "") + text
            end = len(text) if "\r" in text else text.rfind("\n") + 1
            _write(stream, text[:end])
            self._unfinished_lines[rank, stream] = text[end:]
        for rank, stream in sorted(self._unfinished_lines) if all_of_it else ():
            _write(stream, self._unfinished_lines.pop((rank, stream)))


def _write(stream: str, text: str) -> None:
    if text:
        print(text, end="", file=getattr(sys, stream), flush=True)
