"""The handles of asynchronous calls, and their futures."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from pgworld.collectives.call import Call, each_tensor
from pgworld.collectives.groups import Endpoint
from pgworld.errors import UnsupportedError
from pgworld.isolation.compiling import never_compile
from pgworld.patching import Patches, find
from pgworld.scheduler import Wait, current

_KEYS = torch._C.DispatchKey
_HIDDEN = torch._C.DispatchKeySet(_KEYS.ADInplaceOrView)
for _key in (
    "Python",
    "PythonTLSSnapshot",
    "AutogradFunctionality",
    "AutogradOther",
    "AutocastCPU",
    "AutocastCUDA",
):
    _HIDDEN |= torch._C.DispatchKeySet(getattr(_KEYS, _key))
unseen = partial(find("torch._C:_ExcludeDispatchKeyGuard"), _HIDDEN)
"""In this, operators escape dispatch modes, autograd and version counters, as a real backend's writes do."""


class Work(dist.Work):
    def __init__(self, calls: Sequence[Call], results: list[Any]) -> None:
        super().__init__()
        self._calls, self._results = calls, results
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        for call in self._calls:
            call.member.endpoint.exchange.wait(call, timeout.total_seconds() if timeout else None)
        if self._calls:
            if _owners_in_cpp(self):
                self._results = []  # This object may linger, and memory trackers would count them.
            elif self in (works := self._calls[0].member.endpoint.works)[-1:]:
                works.pop()
            else:
                sweep(self._calls[0].member.endpoint)
        return True

    def is_completed(self) -> bool:
        return all(call.member.endpoint.exchange.poll(call) for call in self._calls)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return next((call.error for call in self._calls if call.error), None)

    def result(self) -> list[Any]:
        return self._results

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def source_rank(self) -> int:
        if not self._calls or self._calls[0].op != "recv" or self._calls[0].peer is None:
            raise RuntimeError("only a receive that has completed has a source rank")
        return self._calls[0].peer

    _source_rank = source_rank

    def get_future(self) -> Any:
        """Finished if peers can get here without this rank's help, since C++ may wait for it unseen."""
        if self._future is None:
            self._future = torch.futures.Future()
            results = self._results
            if all(call.member.endpoint.exchange.let_peers_arrive(call) for call in self._calls):
                self._resolve(results)
            else:
                self._resolve_later(results)
        future = self._future
        if future.done() and _owners_in_cpp(self):
            self._future = None
        return future

    def _resolve(self, results: list[Any]) -> None:
        future = self._future
        try:
            self.wait()
        except BaseException as error:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError("the run has ended"))
            if not isinstance(error, Exception) or _owners_in_cpp(self):
                raise
        else:
            future.set_result(results)

    def _resolve_later(self, results: list[Any]) -> None:
        # Callbacks must run as this rank and may communicate, so they get a thread, as they do on Gloo.
        thread = threading.Thread(target=self._resolve, args=(results,), name="pgworld future", daemon=True)
        thread.start()
        if torch._C._current_graph_task_id() != -1:
            # DDP waits in C++ at the end of backward. This runs before that, where a deadlock can be seen.
            for callback in (self.wait, thread.join):
                torch.autograd.Variable._execution_engine.queue_callback(callback)


never_compile(Work.wait, Work.is_completed, Work.get_future)
_FINISHED = Work((), [])
FINISHED = _FINISHED.boxed()


def start(call: Call, results: Any) -> Any:
    """Issue an asynchronous call, and return its boxed handle."""
    endpoint = call.member.endpoint
    handle = Work((call,), list(each_tensor(results)) if type(results) is list else [results])
    endpoint.exchange.start(call, handle)
    if call.member.coalescing is not None:
        call.member.coalescing.append(handle)
    if len(endpoint.works) >= endpoint.sweep_at:
        sweep(endpoint)
    endpoint.works.append(handle)
    return handle.boxed()


def combine(handles: Sequence[Work]) -> Work:
    calls = [call for handle in handles for call in handle._calls]
    combined = Work(calls, [result for handle in handles for result in handle._results])
    for call in calls:
        if watch := call.member.endpoint.watches.get(call):
            watch.follow(combined)
    return combined


def sweep(endpoint: Endpoint) -> None:
    """Let go of handles that C++ is done with.

    C++ does not keep the Python half of a `Work` alive, and waits for ever on one that has lost it.
    """
    works = endpoint.works
    # The list, the loop's variable and getrefcount's argument make three references.
    works[:] = [w for w in works if _owners_in_cpp(w) or (sys.getrefcount(w) > 3 and not w._calls[0].settled)]
    endpoint.sweep_at = 2 * len(works) + 8


_orphans: list[Work] = []


def unregister_finished(endpoint: Endpoint) -> Callable[[], None] | None:
    """An errand for the rank's thread. At exit, torch warns of functional collectives never waited for."""
    handles = [w for w in endpoint.works if w._results and _owners_in_cpp(w) and w._calls[0].done]

    def errand() -> None:
        for tensor in [tensor for handle in handles for tensor in handle._results]:
            with contextlib.suppress(RuntimeError), unseen():
                torch.ops._c10d_functional.wait_tensor(tensor)

    return errand if handles else None


def outlive(endpoint: Endpoint) -> None:
    """The world is closing. A functional collective's result may still be waited for, from C++."""
    works, endpoint.works = endpoint.works, []
    for handle in filter(_owners_in_cpp, works):
        handle._calls, handle._results = [call for call in handle._calls if call.error], []
        _orphans.append(handle)
    if works:
        _orphans[:] = filter(_owners_in_cpp, _orphans)


def address_of(handle: Any) -> int:
    """Of the C++ object. pybind11 keeps its pointer after the Python object's header."""
    return _pointer_at(id(handle) + object.__basicsize__).value or 0


def _owners_in_cpp(handle: Work) -> int:
    # c10 keeps its count after the virtual table.
    return _count_at(address_of(handle) + ctypes.sizeof(ctypes.c_void_p)).value - 1


_pointer_at, _count_at = ctypes.c_void_p.from_address, ctypes.c_uint32.from_address


def _wait_for_future(original: Callable[[Any], Any], future: Any) -> Any:
    strand = current()
    if strand is not None and not strand.held and not future.done():
        future.add_done_callback(lambda _: strand.scheduler.wake(strand))
        strand.scheduler.wait_until(strand, future.done, Wait.THREADS, "waits for a future")
    return original(future)


def install(patches: Patches) -> None:
    if (_owners_in_cpp(Work((), [])), _owners_in_cpp(_FINISHED)) != (0, 1):
        raise UnsupportedError(f"pgworld does not know how torch {torch.__version__} lays out c10d.Work")
    patches.wrap("torch._C:Future.wait", _wait_for_future)
