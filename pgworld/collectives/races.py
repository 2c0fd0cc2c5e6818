"""Notices a buffer that changes while its operation is in flight, and a handle that is dropped."""

import ctypes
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
_storage_of = find("torch._C:_storage_id")


def _contents(tensor: Tensor) -> Any:
    if tensor.is_cpu and tensor.is_contiguous():
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.numel() else b""
    with unseen():
        return _contents(tensor.detach().to("cpu").contiguous())


def _has_own_counter(tensor: Tensor) -> bool:
    return not tensor.is_inference() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _needs_comparing(tensor: Tensor) -> bool:
    return (tensor.is_cpu and tensor.nbytes <= _COMPARED_BYTES) or not _has_own_counter(tensor)


class Watch:
    """A version counter is cheap, but views share one and `.data` escapes it. Contents tell the truth."""

    def __init__(self, call: Call, handle: Any, thorough: bool) -> None:
        self.call = call
        self.follow(handle)
        tensors = [] if call.signature.device.startswith("sparse") else list(call.tensors())
        self._versions = [(tensor, tensor._version) for tensor in tensors if not tensor.is_inference()]
        self._compared = [t for t in tensors if thorough or (call.direct and _needs_comparing(t))]
        self.storages = self._compared and set(map(_storage_of, self._compared))
        self._contents = self._compared and list(map(_contents, self._compared))

    def follow(self, handle: Any) -> None:
        self.handle = weakref.ref(handle)

    def refresh(self) -> None:
        self._contents = list(map(_contents, self._compared))

    def change(self) -> RaceError | None:
        for tensor, version in self._versions:
            if tensor._version != version and _has_own_counter(tensor):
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
        # A group's collectives end in order.
        return earlier.member is call.member and not call.point_to_point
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
                calls += [call] if call.direct else []
                del endpoint.watches[call]
    return reports.never_completed(calls) if calls else None
