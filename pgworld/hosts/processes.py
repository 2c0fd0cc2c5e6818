"""The host whose ranks are processes of this machine."""

import codecs
import contextlib
import os
import selectors
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch

from pgworld.errors import Error, RankExitError, UsageError
from pgworld.hosts import forkserver, meeting
from pgworld.hosts.supervised import SupervisedHost
from pgworld.hosts.worker.watch import STOP_SIGNAL
from pgworld.hosts.worker.worker import Placement
from pgworld.isolation.environment import launcher_variables, working_directory
from pgworld.options import Options
from pgworld.rank_sets import format_ranks

MOST_PROCESSES = 256
_SECONDS_TO_EXIT = 30.0


class _Child:
    """One worker, and the threads that read from and write to it. Ctrl-C cannot tear a message on those."""

    def __init__(self, host: "ProcessHost", rank: int, server: forkserver.Server, folder: str) -> None:
        self._host, self._rank = host, rank
        self.pid: int | None = None
        self.outbox: SimpleQueue[bytes] = SimpleQueue()
        ours, theirs = zip(*(socket.socketpair(),), *(os.pipe() for _ in range(3)))
        self._orders = Connection(ours[0].detach())
        self._stdout, self._stderr, self._news = ours[1:]
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {
            self._stdout: ("stdout", decoder("replace")),
            self._stderr: ("stderr", decoder("replace")),
        }
        descriptors = [theirs[0].detach(), *theirs[1:]]
        with contextlib.suppress(ConnectionError):  # The server has ended, which the reader will find.
            server.fork(descriptors, folder)
        for descriptor in descriptors:
            os.close(descriptor)
        self._writer = threading.Thread(target=self._write, name=f"pgworld to rank {rank}", daemon=True)
        self.reader = threading.Thread(target=self._read, name=f"pgworld from rank {rank}", daemon=True)
        self._writer.start()
        self.reader.start()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._orders.send_bytes(message := self.outbox.get())
                if not message:
                    return

    def _read(self) -> None:
        with open(self._news, "rb", buffering=0) as news, selectors.DefaultSelector() as selector:
            self.pid = int(news.readline() or 0) or None
            sources: list[Any] = [self._orders, news, *self._streams]
            for source in sources:
                selector.register(source, selectors.EVENT_READ)
            for descriptor in self._streams:
                os.set_blocking(descriptor, False)
            ready: set[Any] = set()
            while news not in ready:
                ready = {key.fileobj for key, _ in selector.select()}
                answer = None
                if self._orders in ready:
                    try:
                        answer = self._orders.recv_bytes()
                    except (EOFError, OSError):
                        selector.unregister(self._orders)
                for descriptor in self._streams.keys() & selector.get_map().keys():
                    if not self._read_output(descriptor):
                        selector.unregister(descriptor)
                if answer:
                    self._host._answered(self._rank, answer[1:], answer[:1] == forkserver.TROUBLE)
            status, self.pid = news.readline(), None
        self.outbox.put(b"")
        self._writer.join()
        self._orders.close()
        for descriptor in self._streams:
            os.close(descriptor)
        self._host._lost(self._rank, RankExitError.of(self._rank, int(status) if status else None))

    def _read_output(self, descriptor: int) -> bool:
        """Takes all that the pipe holds, and returns whether it is still open."""
        name, decoder = self._streams[descriptor]
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return True
        if text := decoder.decode(data):
            self._host._wrote(self._rank, name, text)
        return bool(data)

    def kill(self) -> None:
        if pid := self.pid:
            forkserver.kill(pid)


class ProcessHost(SupervisedHost):
    def __init__(self, options: Options, namespace: dict[str, Any] | None) -> None:
        if options.world_size > MOST_PROCESSES:
            raise UsageError(
                f"host='processes' starts up to {MOST_PROCESSES} ranks, not {options.world_size:,}. "
                "For more, use host='threads'."
            )
        super().__init__(options, namespace)
        self._children: dict[int, _Child] = {}
        self._servers: list[forkserver.Server] = []
        self._followed: dict[str, Any] = {}
        self._store = meeting.open_store("127.0.0.1")
        self._undo = contextlib.ExitStack()
        self._folder = self._undo.enter_context(meeting.folder())
        try:
            self._start(range(options.world_size))
            self._connect()
        except BaseException:
            self.close()
            raise

    def _start(self, ranks: Iterable[int]) -> None:
        server, size = forkserver.server(), self.options.world_size
        server.users += 1
        self._servers.append(server)
        self._followed = self._followed or _caller()
        address, orders = ("127.0.0.1", self._store.port), {}
        for rank in ranks:
            self._children[rank] = _Child(self, rank, server, self._folder)
            variables = launcher_variables(rank, size) | meeting.variables(*address)
            variables |= dict.fromkeys(meeting.INTERFACE_VARIABLES, meeting.LOOPBACK_INTERFACE)
            orders[rank] = ("start", Placement(self.options, rank, address, self._folder, variables))
        try:
            self._ask_each(dict.fromkeys(orders, ("follow", self._followed, True)))
        except RankExitError as error:
            if error.exit_code is not None:
                raise
            raise Error(
                f"{sys.executable} could not start the ranks' processes, and says why on stderr"
            ) from None
        self._ask_each(orders)

    def _prepare(self) -> None:
        if stuck := self._stop_stragglers():
            warnings.warn(
                f"{format_ranks(stuck)} did not stop, so it is started afresh, without its variables",
                stacklevel=5,
            )
            for rank in stuck:
                self._children[rank].kill()
                self._children[rank].reader.join()
        if unreported := self._gone.keys() - self._reported - stuck:
            self._reported |= unreported
            raise self._gone[min(unreported)]
        if lost := sorted(self._gone):
            self._gone, self._reported, self._connected = {}, set(), False
            self._lenders |= dict.fromkeys(lost, self._new_lender())
            self._start(lost)
        now, before = _caller(), self._followed
        if changes := {name: value for name, value in now.items() if value != before[name]}:
            old, new = before["environment"], now["environment"]
            changes["environment"] = {
                n: new.get(n) for n in old.keys() | new.keys() if old.get(n) != new.get(n)
            }
            self._followed = now
            self._ask("follow", changes, False)

    def _send(self, messages: dict[int, bytes]) -> None:
        for rank, message in messages.items():
            self._children[rank].outbox.put(message)

    def _signal(self, ranks: Iterable[int]) -> None:
        for pid in filter(None, (self._children[rank].pid for rank in ranks)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, STOP_SIGNAL)

    def close(self) -> None:
        wanted: set[str] = set()
        try:
            if self._runs and not self._busy:
                answers, _ = self._answers({0: ("slow_imports",)})
                wanted = answers[0] if isinstance(answers.get(0), set) else set()
            for rank, child in self._children.items():
                if rank in self._busy:
                    child.kill()
                else:
                    child.outbox.put(b"")
            deadline = time.monotonic() + _SECONDS_TO_EXIT
            for child in self._children.values():
                child.reader.join(max(deadline - time.monotonic(), 0))
        finally:
            for child in self._children.values():
                child.kill()
            for child in self._children.values():
                child.reader.join(_SECONDS_TO_EXIT)
            for server in self._servers:
                server.release(sorted(wanted))
            self._children, self._servers, self._store = {}, [], None
            self._undo.close()
            super().close()
        self._pass_output(None, all_of_it=True)


def _caller() -> dict[str, Any]:
    """What ranks inherit from the calling process, at the start and whenever it changes."""
    return {
        "environment": dict(os.environ),
        "directory": working_directory(),
        "path": list(sys.path),
        "arguments": list(sys.argv),
        "dtype": torch.get_default_dtype(),
    }
