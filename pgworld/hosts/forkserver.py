"""A process that imports torch once, and forks a worker for each rank.

It never runs an operator or starts a thread, so forking it is safe whatever the caller has done.
`multiprocessing`'s fork server would import the caller's `__main__` again.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import types
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NoReturn

_READ_AT_IMPORT = ("TORCH_", "PYTORCH_", "OMP_", "MKL_", "KMP_", "LD_", "PYTHON", "CUDA_", "ATEN_", "GLOG_")
_PR_SET_PDEATHSIG = 1
ANSWER, TROUBLE = b"A", b"T"
"""An answer's first byte says whether the run has failed."""


class Server:
    """The caller's side."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings, self.owner, self.users = settings, os.getpid(), 0
        self._socket, theirs = socket.socketpair(
            type=socket.SOCK_DGRAM if sys.platform == "darwin" else socket.SOCK_SEQPACKET
        )
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        with theirs:
            # In a session of its own, Ctrl-C reaches only the caller, which passes it on in good order.
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": path},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self.stop)

    def fork(self, descriptors: Sequence[int], folder: str) -> None:
        """Descriptors are for orders, stdout, stderr, and news of the process: its id, then its status."""
        socket.send_fds(self._socket, [pickle.dumps(("fork", folder))], descriptors)

    def release(self, preload: Sequence[str]) -> None:
        self.users -= 1
        if self is not _latest and not self.users:
            self.stop()
        elif preload:
            with contextlib.suppress(OSError):
                self._socket.send(pickle.dumps(("preload", preload)))

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._socket.close()
        if self.owner == os.getpid():
            self.process.terminate()
            self.process.wait()


_lock = threading.Lock()
_latest: Server | None = None


def server() -> Server:
    """Starts one, unless the last would give the same workers. It does not wait for it."""
    global _latest
    settings = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}
    with _lock:
        old = _latest if _latest and _latest.owner == os.getpid() else None
        if old is None or old.settings != settings or old.process.poll() is not None:
            if old is not None and not old.users:
                old.stop()
            _latest = Server(settings)
        assert _latest is not None
        return _latest


def serve(descriptor: int) -> None:
    """The server's side. When the caller has gone, so have all the workers."""
    caller, requests = os.getppid(), socket.socket(fileno=descriptor)
    gc.disable()  # Importing makes many objects and little garbage.
    importlib.import_module("pgworld.hosts.worker.desk")
    importlib.import_module("pgworld.collectives.backend").backend_names()
    _preload([])
    children: dict[int, tuple[int, str]] = {}
    wakeups, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while os.getppid() == caller:
            ready, _, _ = select.select([requests, wakeups], [], [], 0.25)
            if wakeups in ready:
                wakeups.recv(4096)
                _reap(children)
            if requests not in ready:
                continue
            message, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 4)
            if not message:
                break
            request, argument = pickle.loads(message)
            if request == "preload":
                _preload(argument)
                continue
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                for held in (requests, wakeups, wakeup):
                    held.close()
                _become_worker(descriptors, [news for news, _ in children.values()])
            *others, news = descriptors
            children[pid] = news, argument
            _tell(news, pid)
            for other in others:
                os.close(other)
    finally:
        for pid, (_, folder) in children.items():
            kill(pid)
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _preload(modules: Sequence[str]) -> None:
    for module in modules:
        with contextlib.suppress(ImportError):  # The caller's path may have grown since.
            importlib.import_module(module)
    gc.freeze()  # A collection would write to every object, and so copy every page.
    # These only unregister torch's operators, which would take as long as the rest of a short world.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def _reap(children: dict[int, tuple[int, str]]) -> None:
    for pid in list(children):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            kill(pid)  # What it started goes too. Until it is reaped, nobody else can have its id.
            news, _ = children.pop(pid)
            _tell(news, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(news)


def _tell(news: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(news, b"%d\n" % number)


def kill(pid: int) -> None:
    """A worker and its process group."""
    for send in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def _become_worker(descriptors: Sequence[int], inherited: Sequence[int]) -> NoReturn:
    status = 1
    try:
        orders, stdout, stderr, news = descriptors
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for descriptor in (stdout, stderr, news, *inherited):
            os.close(descriptor)
        os.set_inheritable(orders, False)
        for stream in (sys.stdout, sys.stderr):
            # torch's log handlers hold these objects, but they took their old files to be seekable.
            binary = open(stream.fileno(), "wb", closefd=False)  # noqa: SIM115
            io.TextIOWrapper.__init__(stream, binary, "utf-8", "backslashreplace", line_buffering=True)  # type: ignore[arg-type]
        sys.modules["__main__"] = types.ModuleType("__main__")
        gc.enable()
        _take_orders(Connection(orders))
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def _take_orders(connection: Connection) -> None:
    from pgworld.hosts.worker.desk import Desk, wind_up

    desk, pid = Desk(), os.getpid()
    with contextlib.suppress(EOFError, ConnectionError):
        while message := connection.recv_bytes():
            answer = desk.serve_pickled(message)
            if os.getpid() != pid:  # The program forked, and its child has come back here.
                return
            connection.send_bytes((TROUBLE if desk.troubled else ANSWER) + answer)
    wind_up()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
