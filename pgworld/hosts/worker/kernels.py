"""Shows the ledger each call on its way to torch's own kernel, and each wait for one."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pgworld.collectives import operators, work
from pgworld.collectives.call import Call
from pgworld.errors import Error
from pgworld.hosts.worker.connections import Connection, Connections
from pgworld.hosts.worker.ledger import Entry, Ledger
from pgworld.isolation.compiling import never_compile
from pgworld.patching import Patches, find
from pgworld.source import find_site

_MOST_HANDLES = 8192


class Kernels:
    def __init__(self, connections: Connections, ledger: Ledger) -> None:
        self._connections, self._ledger = connections, ledger
        self._handles: dict[int, tuple[Call, Entry, Connection]] = {}
        """By the address of a `Work`. Holding the object would hold its tensors, if only C++ waits for it."""
        self.broken = False
        """A wait has failed, which on Gloo ends the group even if the program catches the error."""

    def install(self, patches: Patches) -> None:
        library = torch.library.Library("c10d", "IMPL")
        patches.on_undo(library._destroy)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, build in operators._BUILDERS.items():
                if name in operators._SINCE_2_16 and not hasattr(torch.ops.c10d, name):
                    continue
                operator = find(f"torch:ops.c10d.{name}.default")
                for key in operators._DEVICES:
                    if operator.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
                        library.impl(name, self._kernel(operator, key, build), key, allow_override=True)
        patches.wrap("torch.distributed:Work.wait", self._wait)
        patches.wrap("torch._C:Future.wait", wait_for_future)

    def _kernel(self, operator: Any, key: str, build: operators.Build) -> Callable[..., Any]:
        group_at = [argument.name for argument in operator._schema.arguments].index("process_group")
        returns = len(operator._schema.returns)
        device, by_handle, ledger = operators._DEVICES[key], self._connections.by_handle, self._ledger
        torchs_own = torch.library.get_kernel(operator, key).call_boxed
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

        def kernel(*arguments: Any) -> Any:
            connection = by_handle.get(dist.ProcessGroup.unbox(arguments[group_at]))
            if connection is None:
                return torchs_own(keys, *arguments)
            if connection.live is None:
                raise Error(f"{connection.label.title} has lost a member; make it again with new_group")
            call = build(connection.member, device, *arguments)
            call.site = find_site(sys._getframe(1))
            entry = ledger.issue(call, connection.label)
            if not ledger.options.trace_data:
                call.inputs = call.outputs = []
            if connection.replacement is not None:
                arguments = (*arguments[:group_at], connection.replacement, *arguments[group_at + 1 :])
            if not returns:  # monitored_barrier, which waits here.
                with ledger.waiting_for(None):
                    return self._or_broken(torchs_own, keys, *arguments)
            result = torchs_own(keys, *arguments)
            if (boxed := result[1] if returns == 2 else result) is not None:
                if len(self._handles) >= _MOST_HANDLES:
                    del self._handles[next(iter(self._handles))]
                self._handles[_address(dist.Work.unbox(boxed))] = call, entry, connection
            return result

        never_compile(kernel)
        return kernel

    def _wait(self, original: Callable[..., bool], handle: Any, *args: Any, **kwargs: Any) -> bool:
        known = self._handles.pop(_address(handle), None)
        if known is None:
            return original(handle, *args, **kwargs)
        (call, entry, connection), ledger = known, self._ledger
        call.busy_before_wait = time.perf_counter() - ledger.clock_origin
        with ledger.waiting_for(None if any(args) or any(kwargs.values()) else entry):
            done = self._or_broken(original, handle, *args, **kwargs)
        if call.op == "recv" and call.peer is None:
            ledger.received_from(call, connection.label, handle._source_rank())
        ledger.settle(call)
        return done

    def _or_broken(self, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return wait(*args, **kwargs)
        except RuntimeError:
            self.broken = True
            raise


def wait_for_future(original: Callable[[Any], Any], future: Any) -> Any:
    """Its frame tells the watch what the thread is doing."""
    return original(future)


def _address(handle: Any) -> int:
    return work._pointer_at(id(handle) + object.__basicsize__).value or 0


never_compile(Kernels._wait, wait_for_future)
