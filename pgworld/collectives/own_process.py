"""Makes a `ProcessCommunicator` into a backend of torch's, for a rank that is a process of its own.

Calls are caught at the c10d operators, as on threads, since a `ProcessGroup` written in Python would hide
them from torch's dispatch modes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from pgworld.collectives import creation, operators, transfer
from pgworld.collectives.backend import ProcessCommunicator
from pgworld.collectives.call import Call, each_tensor
from pgworld.collectives.groups import Round
from pgworld.collectives.layers import Kernel, device_finder
from pgworld.errors import Error, UnsupportedError
from pgworld.isolation.compiling import never_compile
from pgworld.patching import Patches, find

Connect = Callable[[Any, int, int, float], ProcessCommunicator]
"""Is given a group's store, this process's rank in it, its size, and its timeout in seconds."""
_CPU = torch.device("cpu")
_as_work = find("torch._C._distributed_c10d:_create_work_from_future")
_patches = Patches()
_members: dict[Any, "_Member"] = {}
"""By the backend object that torch was given."""
_registered: set[str] = set()


class _Member:
    def __init__(self, name: str, communicator: ProcessCommunicator, rank: int, size: int) -> None:
        self.name, self.communicator, self.rank = name, communicator, rank
        self.group = SimpleNamespace(ranks=range(size), title="the group")
        self.collectives = 0
        self.aborted = False
        self.queue = ThreadPoolExecutor(1, f"pgworld {name}")

    def start(self, call: Call, results: list[Any]) -> Any:
        """Collectives run one after another on the group's thread. Each message has a thread of its own."""
        if call.signature.device.startswith("sparse") or (call.point_to_point and call.peer is None):
            form = "a receive from any source" if call.point_to_point else "sparse tensors"
            raise UnsupportedError(f"the {self.name} backend has {form} only with host='threads'")
        if self.aborted:
            raise Error("this process group has been aborted")
        future: Any = torch.futures.Future()

        def see_through(action: Callable[[], None]) -> None:
            try:
                action()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(results)

        if call.point_to_point:
            finish = transfer.start_message(self.communicator, call)
            threading.Thread(
                target=see_through, args=(finish,), name=f"pgworld {self.name}", daemon=True
            ).start()
        else:
            self.collectives += 1
            self.queue.submit(see_through, lambda: transfer.move(self.communicator, Round([call], 0)))
        return future


def _member_of(group: Any) -> _Member | None:
    return _members.get(group._get_backend(_CPU)) if _CPU in group._device_types else None


def _kernel(operator: Any, build: operators.Build, foreign: Kernel) -> Kernel:
    group_at = [argument.name for argument in operator._schema.arguments].index("process_group")
    returns, device_of = len(operator._schema.returns), device_finder(operator)

    def kernel(keys: Any, *arguments: Any) -> Any:
        member = _member_of(dist.ProcessGroup.unbox(arguments[group_at]))
        if member is None or (device := device_of(keys.raw_repr())) is None:
            return foreign(keys, *arguments)
        first = arguments[0]
        results = list(each_tensor(first)) if type(first) is list else [first]
        # A future that fails in a callback fails for C++ too, which one given an exception does not.
        future = member.start(build(member, device, *arguments), results).then(lambda done: done.value())
        work = _as_work(future)
        if not returns:
            work.wait()
        return (first, work.boxed()) if returns == 2 else work.boxed() if returns else None

    never_compile(kernel)
    return kernel


def _sequence_number(original: Callable[[Any], int], group: Any) -> int:
    member = _member_of(group)
    return member.collectives if member else original(group)


def _shut_down(original: Callable[[Any], None], group: Any) -> None:
    if member := _member_of(group):
        del _members[group._get_backend(_CPU)]
        member.queue.shutdown()
        if not member.aborted:
            member.communicator.close()
    original(group)


def _abort(original: Callable[[Any], None], group: Any) -> None:
    if member := _member_of(group):
        member.aborted = True
        member.communicator.abort()
        member.queue.shutdown(wait=False)
    original(group)


def is_registered(name: str) -> bool:
    return name in _registered


def register(name: str, connect: Connect) -> str:
    """From now on `init_process_group(name)` works in this process. Returns the name."""

    def create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        shell = creation.shell_maker()(rank, size)
        _members[shell] = _Member(name, connect(store, rank, size, timeout.total_seconds()), rank, size)
        return shell

    if not _registered:
        operators.override(_patches, _kernel)
        _patches.wrap("torch.distributed:ProcessGroup._get_sequence_number_for_group", _sequence_number)
        _patches.wrap("torch.distributed:ProcessGroup.shutdown", _shut_down)
        _patches.wrap("torch.distributed:ProcessGroup.abort", _abort)
    _registered.add(name)
    dist.Backend.register_backend(name, create, devices=["cpu"])
    return name
