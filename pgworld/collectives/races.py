"""Notices a buffer that changes while its operation is in flight, and a handle that is dropped."""

import ctypes
import functools
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from pgworld.collectives import reports
from pgworld.collectives.call import Call
from pgworld.collectives.groups import Endpoint
from pgworld.collectives.work import sweep, unseen
from pgworld.errors import RaceError
from pgworld.patching import find

_COMPARED_BYTES = 1 << 20
_FRONT_END = (
    "distributed_c10d.py",
    "c10d_logger.py",
    "contextlib.py",
    os.path.join("collectives", "operators.py"),
)
_storage_of = find("torch._C:_storage_id")


def _is_direct(call: Call) -> bool:
    """Whether the program called `torch.distributed` itself, rather than through DDP, DTensor or the like."""
    return not call.site.through or _is_front_end(call.site.through[-1].co_filename)


@functools.lru_cache(maxsize=256)
def _is_front_end(file: str) -> bool:
    return file.endswith(_FRONT_END)


def _contents(tensor: Tensor) -> Any:
    if tensor.is_cpu and tensor.is_contiguous():
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.numel() else b""
    with unseen():
        return _contents(tensor.detach().to("cpu").contiguous())


class Watch:
    """A version counter is cheap, but views share one and `.data` escapes it. Contents tell the truth."""

    def __init__(self, call: Call, handle: Any, thorough: bool) -> None:
        self.call = call
        self.direct = _is_direct(call)
        self.follow(handle)
        self._versions: list[tuple[Tensor, int]] = []
        self._compared: list[Tensor] = []
        for tensor in call.tensors():
            if tensor.is_sparse:
                continue
            size = tensor.nbytes
            counted = not tensor.is_inference() and size == tensor.untyped_storage().nbytes()
            if counted:
                self._versions.append((tensor, tensor._version))
            if thorough or (self.direct and (not counted or (size <= _COMPARED_BYTES and tensor.is_cpu))):
                self._compared.append(tensor)
        self.storages = set(map(_storage_of, self._compared))
        self.refresh()

    def follow(self, handle: Any) -> None:
        self.handle = weakref.ref(handle)

    def refresh(self) -> None:
        self._contents = list(map(_contents, self._compared))

    def change(self) -> RaceError | None:
        for tensor, version in self._versions:
            if tensor._version != version:
                return reports.changed_in_flight(self.call)
        if self._compared and self._contents != list(map(_contents, self._compared)):
            return reports.changed_in_flight(self.call)
        return None


def watch(call: Call, handle: Any, thorough: bool) -> None:
    call.member.endpoint.watches[call] = Watch(call, handle, thorough)


def overlapping(calls: Sequence[Call]) -> list[Watch]:
    """The watches whose contents may rightly change when these calls' data moves."""
    found = []
    for call in calls:
        if watches := call.member.endpoint.watches:
            comparing = [watch for watch in watches.values() if watch.storages]
            if comparing and call.writes and not call.signature.device.startswith("sparse"):
                storages = set(map(_storage_of, call.tensors()))
                found += [watch for watch in comparing if not storages.isdisjoint(watch.storages)]
            elif call in watches and watches[call].storages:
                found.append(watches[call])
    return found


def first_change(watches: Iterable[Watch]) -> RaceError | None:
    return next(filter(None, (watch.change() for watch in watches)), None)


def completed_by(call: Call) -> list[Watch]:
    """Stop watching `call`, and the earlier calls that its completion vouches for."""
    watches = call.member.endpoint.watches
    own = watches.pop(call, None)
    implied = [earlier for earlier in watches if earlier.done and _vouches(call, earlier)]
    return [*([own] if own else []), *map(watches.pop, implied)]


def _vouches(call: Call, earlier: Call) -> bool:
    if earlier.issued_at > call.issued_at or call.round is None:
        return False
    if not earlier.point_to_point:
        return (
            earlier.member is call.member and not call.point_to_point
        )  # A group's collectives end in order.
    # A message is known to have arrived once its peer has been heard from since.
    peer = earlier.member.group.ranks[earlier.peer or 0]
    heard = (other for other in call.round.arrived() if other.rank == peer and other.op != "recv")
    partner = next(
        (other for other in (earlier.round.arrived() if earlier.round else ()) if other is not earlier),
        earlier,
    )
    return any(other.issued_at > (partner.resumed_at or float("inf")) for other in heard)


def dropped(endpoints: Iterable[Endpoint]) -> RaceError | None:
    """At the end of a run: calls that the program can no longer wait for, and never saw complete."""
    calls = []
    for endpoint in endpoints:
        if endpoint.works:
            sweep(endpoint)
        for call, watch in list(endpoint.watches.items()):
            if watch.handle() is None and call.error is None:
                calls += [call] if watch.direct else []
                del endpoint.watches[call]
    return reports.never_completed(calls) if calls else None
