"""Shows the ledger each call on its way to torch's own kernel, and each wait for one."""

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pgworld.collectives import layers, operators, own_process, work
from pgworld.collectives.call import Call
from pgworld.errors import Error
from pgworld.hosts.worker.connections import Connections
from pgworld.hosts.worker.ledger import Entry, Ledger
from pgworld.hosts.worker.notices import Label
from pgworld.isolation.compiling import never_compile
from pgworld.patching import Patches
from pgworld.source import find_site

_MOST_HANDLES = 8192


@dataclass(slots=True)
class _Pending:
    call: Call
    entry: Entry
    label: Label
    handle: Any
    """Only of a message, which Gloo silently cancels if its handle is dropped."""
    finish: Callable[[], None] | None


class Kernels:
    def __init__(self, connections: Connections, ledger: Ledger) -> None:
        self._connections, self._ledger = connections, ledger
        self._pending: dict[int, _Pending] = {}
        """By the address of a `Work`. Holding the object would hold its tensors, if only C++ waits for it."""
        self.broken = False
        """A wait has failed, which on Gloo ends the group even if the program catches the error."""

    def install(self, patches: Patches) -> None:
        operators.override(patches, self._kernel)
        patches.wrap("torch.distributed:Work.wait", self._wait)
        patches.wrap("torch.distributed:Work.is_completed", self._poll)
        patches.wrap("torch._C:Future.wait", wait_for_future)
        patches.on_undo(self.start_over)

    def start_over(self) -> None:
        self._pending.clear()
        self.broken = False

    def _kernel(self, operator: Any, build: operators.Build, beneath: layers.Kernel) -> layers.Kernel:
        group_at = [argument.name for argument in operator._schema.arguments].index("process_group")
        returns = len(operator._schema.returns)
        by_handle, ledger = self._connections.by_handle, self._ledger
        device_of = layers.device_finder(operator)

        def kernel(keys: Any, *arguments: Any) -> Any:
            device = device_of(keys.raw_repr())
            connection = by_handle.get(dist.ProcessGroup.unbox(arguments[group_at]))
            if connection is None or device is None:
                return beneath(keys, *arguments)
            if connection.live is None:
                raise Error(f"{connection.label.title} has lost a member; make it again with new_group")
            call = build(connection.member, device, *arguments)
            call.site = find_site(sys._getframe(1))
            entry = ledger.issue(call, connection.label)
            outputs, finish = arguments[0], None
            strided = device == "cpu" and not all(map(Tensor.is_contiguous, call.tensors()))
            # pgworld's own backends handle strides themselves.
            if strided and not own_process.is_registered(connection.backend):
                arguments, finish = _through_copies(arguments, call.writes)
            if not ledger.options.trace_data:
                call.inputs = call.outputs = []
            if connection.replacement is not None:
                arguments = (*arguments[:group_at], connection.replacement, *arguments[group_at + 1 :])
            if not returns:  # monitored_barrier, which waits here.
                return self._block(None, beneath, keys, *arguments)
            result = beneath(keys, *arguments)
            boxed = result[1] if returns == 2 else result
            if boxed is None:
                ledger.enqueued.append(entry)
            else:
                self._expect(dist.Work.unbox(boxed), _Pending(call, entry, connection.label, None, finish))
            return (outputs, boxed) if returns == 2 else boxed

        never_compile(kernel)
        return kernel

    def _expect(self, handle: Any, pending: _Pending) -> None:
        if pending.call.point_to_point:
            pending.handle = handle
        elif finish := pending.finish:
            # This runs before any wait returns, be that in C++. Some operations have no future.
            with contextlib.suppress(RuntimeError):
                handle.get_future().add_done_callback(lambda _: finish())
                pending.finish = None
        if pending.handle is None and len(self._pending) >= _MOST_HANDLES:
            self._pending = {key: other for key, other in self._pending.items() if other.handle is not None}
        self._pending[work.address_of(handle)] = pending

    def _wait(self, original: Callable[..., bool], handle: Any, *args: Any, **kwargs: Any) -> bool:
        pending = self._pending.pop(work.address_of(handle), None)
        if pending is None:
            return original(handle, *args, **kwargs)
        call, ledger = pending.call, self._ledger
        call.busy_before_wait = time.perf_counter() - ledger.clock_origin
        has_timeout = any(args) or any(kwargs.values())
        done = self._block(None if has_timeout else pending.entry, original, handle, *args, **kwargs)
        if pending.finish:
            pending.finish()
        if call.op == "recv" and call.peer is None:
            ledger.received_from(call, pending.label, handle._source_rank())
        if call.signature.device == "cuda":
            ledger.enqueued.append(pending.entry)
        ledger.settle(call)
        return done

    def _poll(self, original: Callable[[Any], bool], handle: Any) -> bool:
        done = original(handle)
        if pending := self._pending.get(work.address_of(handle)):
            self._ledger.polled = None if done else (pending.entry, time.monotonic())
        return done

    def _block(self, entry: Entry | None, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return self._ledger.wait(entry, partial(wait, *args, **kwargs))
        except RuntimeError:
            self.broken = True
            raise


def _through_copies(arguments: tuple[Any, ...], writes: bool) -> tuple[Any, Callable[[], None] | None]:
    """Gloo ignores strides, and so would move the wrong elements. An operator's outputs come first."""
    with work.unseen():
        staged = tree_map_only(Tensor, Tensor.contiguous, arguments)
    pairs = [
        pair for pair in zip(tree_leaves(arguments[0]), tree_leaves(staged[0])) if pair[0] is not pair[1]
    ]

    def copy_back() -> None:
        with work.unseen():
            for tensor, copy in pairs:
                tensor.copy_(copy)
        pairs.clear()

    return staged, copy_back if writes and pairs else None


def wait_for_future(original: Callable[[Any], Any], future: Any) -> Any:
    """Its frame tells the watch what the thread is doing."""
    return original(future)


never_compile(Kernels._wait, wait_for_future)
