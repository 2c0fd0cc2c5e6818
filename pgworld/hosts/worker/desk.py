"""Where a rank's process takes its orders, including those that concern the process and not the rank."""

import atexit
import contextlib
import gc
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from pgworld.hosts import meeting
from pgworld.hosts.shipping.pickling import Pickler
from pgworld.hosts.worker.lookout import threads_at_work
from pgworld.hosts.worker.worker import Report, Worker

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_SLOW_IMPORTS = {"pytest", "pgworld.pytest_plugin.stand_ins", "unittest.mock", "hypothesis"}
_SLOW_IN_TORCH = {"torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp"}


class Desk:
    """Takes orders, and answers each with a pickled pair: what it returned, and what it raised."""

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self.troubled = False
        """The last order failed, so the other ranks may never finish theirs."""

    def serve(self, order: str, *arguments: Any) -> bytes:
        self.troubled, value = True, None
        try:
            if order == "start":
                self.worker = Worker(*arguments)
            elif order in _ABOUT_THE_PROCESS:
                value = _ABOUT_THE_PROCESS[order](*arguments)
            else:
                value = getattr(self.worker, order)(*arguments)
            self.troubled = isinstance(value, Report) and value.verdict is not None
            return Pickler().dumps((value, None))
        except Exception as error:
            return Pickler().dumps((None, error))
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()

    def serve_pickled(self, message: bytes) -> bytes:
        try:
            order = pickle.loads(message)
        except Exception as error:
            return Pickler().dumps((None, error))
        return self.serve(*order)


def _follow(changes: dict[str, Any], from_scratch: bool) -> None:
    """Take on what the caller has changed about its own process."""
    meeting.change_environment(dict.fromkeys(os.environ if from_scratch else ()) | changes["environment"])
    if changes.get("directory"):
        os.chdir(changes["directory"])
    sys.path[:] = changes.get("path", sys.path)
    sys.argv[:] = changes.get("arguments", sys.argv)
    torch.set_default_dtype(changes.get("dtype", torch.get_default_dtype()))


def _slow_imports() -> set[str]:
    """What later workers would gain from having imported before they are forked."""
    # Importing more of torch could wake CUDA, which a child cannot inherit.
    wanted = _SLOW_IMPORTS if torch.cuda.is_available() else _SLOW_IMPORTS | _SLOW_IN_TORCH
    return wanted & sys.modules.keys()


_ABOUT_THE_PROCESS: dict[str, Callable[..., Any]] = {"follow": _follow, "slow_imports": _slow_imports}


def wind_up() -> None:
    """What a process does at its end, short of tearing down the interpreter, which is slow with torch."""
    for end_pool in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        end_pool()
    while threads_at_work():
        time.sleep(0.005)
    atexit._run_exitfuncs()
    for file in [each for each in gc.get_objects() if type(each) in _FILES] + [sys.stdout, sys.stderr]:
        with contextlib.suppress(OSError, ValueError):
            file.flush()
