"""UCC's objects: a context for each rank, a team for each rank of a group, and a request for each operation.

Nothing here blocks. Requests advance only while someone polls their contexts, which `finish` does.
"""

import enum
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pgworld import Error
from pgworld_backends.ucc.library import IN_PROGRESS, OK, Library, settings

DATATYPES = {
    dtype: number << 3
    for number, dtype in {
        **dict(enumerate((torch.int8, torch.int16, torch.int32, torch.int64))),
        **dict(enumerate((torch.uint8, torch.uint16, torch.uint32, torch.uint64), 5)),
        **dict(enumerate((torch.float32, torch.float64), 11)),
    }.items()
}
"""UCC has 16-bit floats too, but leaves float16 unreduced without saying so."""
TAGS = range(32_760)
_OPS = {"SUM": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3, "BAND": 7, "BOR": 8, "BXOR": 9}
_HAS_THREAD_MODE, _ANY_THREAD = 1, 2
_HAS_RANK_RANGE_AND_OOB = 1 << 2 | 1 << 4 | 1 << 7
_HAS_FLAGS, _HAS_TAG_AND_ACTIVE_SET = 1, 1 << 1 | 1 << 4
_IN_PLACE, _WIDE_COUNTS_AND_OFFSETS = 1, 1 << 2 | 1 << 3
_POLLS_BETWEEN_PAUSES = 32
_abandoned: list["Request"] = []
"""UCC cannot cancel a request, so its buffers must stay."""

Buffer: TypeAlias = Tensor | tuple[Tensor, list[int]] | None
"""A tensor, or one together with the sizes of its pieces."""


class Kind(enum.IntEnum):
    ALLGATHER = 1 << 0
    ALLREDUCE = 1 << 2
    ALLTOALL = 1 << 3
    ALLTOALLV = 1 << 4
    BARRIER = 1 << 5
    BCAST = 1 << 6
    GATHERV = 1 << 10
    REDUCE = 1 << 11
    REDUCE_SCATTER = 1 << 12
    REDUCE_SCATTERV = 1 << 13
    SCATTERV = 1 << 15


class Session:
    """The library, started. It makes a rank's context when that is first needed."""

    def __init__(self, library: Library) -> None:
        self.library, self._contexts = library, dict[int, Any]()
        ffi, c = library
        version = ffi.new("unsigned[3]")
        c.ucc_get_version(version, version + 1, version + 2)
        parameters = ffi.new("struct lib_params *", {"mask": _HAS_THREAD_MODE, "thread_mode": _ANY_THREAD})
        with settings():
            config = library.create("ucc_lib_config_read", ffi.NULL, ffi.NULL)
            try:
                self._handle = library.create("ucc_init_version", version[0], version[1], parameters, config)
            finally:
                c.ucc_lib_config_release(config)

    def context(self, rank: int) -> Any:
        if rank not in self._contexts:
            library = self.library
            # Without an out-of-band exchange, making a context waits for nobody.
            parameters = library.ffi.new("struct context_params *")
            with settings():
                config = library.create("ucc_context_config_read", self._handle, library.ffi.NULL)
                try:
                    self._contexts[rank] = library.create(
                        "ucc_context_create", self._handle, parameters, config
                    )
                finally:
                    library.c.ucc_context_config_release(config)
        return self._contexts[rank]

    def close(self) -> None:
        while self._contexts:
            self.library.c.ucc_context_destroy(self._contexts.popitem()[1])
        self.library.c.ucc_finalize(self._handle)


class _Addresses:
    """The all-gather through which a new team's members find each other, done with a store."""

    def __init__(self, ffi: Any, store: Any, rank: int, size: int) -> None:
        self._ffi, self._store, self._rank, self._size = ffi, store, rank, size
        self._numbers = itertools.count(1)
        self._awaited: dict[int, Any] = {}
        failure = -6  # What UCC is told if the store raises.
        self.callbacks = {
            "start": ffi.callback("int(void *, void *, size_t, void *, void **)", self._start, failure),
            "test": ffi.callback("int(void *)", self._test, failure),
            "release": ffi.callback("int(void *)", lambda request: OK),
        }

    def _start(self, source: Any, target: Any, size: int, owner: Any, request: Any) -> int:
        number = next(self._numbers)
        self._store.set(f"ucc/{number}/{self._rank}", self._ffi.buffer(source, size)[:])
        self._awaited[number], request[0] = target, self._ffi.cast("void *", number)
        return OK

    def _test(self, request: Any) -> int:
        number = int(self._ffi.cast("uintptr_t", request))
        if number in self._awaited:
            keys = [f"ucc/{number}/{rank}" for rank in range(self._size)]
            if not self._store.check(keys):
                return IN_PROGRESS
            gathered = b"".join(self._store.multi_get(keys))
            self._ffi.memmove(self._awaited.pop(number), gathered, len(gathered))
        return OK


class Request:
    """`status` is called until it stops answering `IN_PROGRESS`, and then `release`."""

    def __init__(
        self, team: "Team", action: str, status: Callable[[], int], release: Callable[[], object] = bool
    ) -> None:
        self.team, self.action, self.status, self.release = team, action, status, release


class Team:
    def __init__(self, library: Library, context: Any, store: Any, rank: int, size: int) -> None:
        """Finish `ready` before anything else."""
        self.library, self.context, self.rank = library, context, rank
        ffi, c = library
        self._addresses = _Addresses(ffi, store, rank, size)
        oob = {**self._addresses.callbacks, "size": size, "rank": rank}
        parameters = ffi.new(
            "struct team_params *", {"mask": _HAS_RANK_RANGE_AND_OOB, "rank": rank, "oob": oob}
        )
        self._contexts = ffi.new("void *[]", [context])
        self._handle = handle = library.create("ucc_team_create_post", self._contexts, 1, parameters)
        self.ready = Request(self, "form a team", lambda: c.ucc_team_create_test(handle))

    def post(
        self,
        kind: Kind,
        source: Buffer = None,
        target: Buffer = None,
        op: str = "SUM",
        root: int = 0,
        in_place: bool = False,
        message: tuple[int, int] | None = None,
    ) -> Request:
        """A broadcast with `message`, a destination and a tag, goes to that rank alone."""
        ffi, c = self.library
        flags = _WIDE_COUNTS_AND_OFFSETS | _IN_PLACE * in_place
        arguments = ffi.new("struct arguments *")
        arguments.mask, arguments.flags, arguments.kind = _HAS_FLAGS, flags, kind
        arguments.op, arguments.root = _OPS[op], root
        kept = [arguments, self._describe(arguments.source, source), self._describe(arguments.target, target)]
        if message is not None:
            arguments.mask |= _HAS_TAG_AND_ACTIVE_SET
            arguments.active_set, arguments.tag = (root, message[0] - root, 2), message[1]
        action, made = f"perform {kind.name.lower()}", ffi.new("struct request **")
        self.library.check(c.ucc_collective_init(arguments, made, self._handle), action)
        request = made[0]
        self.library.check(c.ucc_collective_post(request), action)
        return Request(
            self, action, lambda: request.status, lambda: (c.ucc_collective_finalize(request), kept)
        )

    def _describe(self, field: Any, buffer: Buffer) -> Any:
        """Returns what must stay alive until the operation ends."""
        if isinstance(buffer, tuple):
            tensor, sizes = buffer
            counts = self.library.ffi.new("uint64_t[]", sizes)
            offsets = self.library.ffi.new("uint64_t[]", [0, *itertools.accumulate(sizes)])
            field.pieces = (tensor.data_ptr(), counts, offsets, DATATYPES[tensor.dtype])
            return tensor, counts, offsets
        if buffer is not None:
            field.whole = (buffer.data_ptr(), buffer.numel(), DATATYPES[buffer.dtype])
        return buffer

    def destroy(self) -> Request:
        return Request(self, "destroy a team", lambda: self.library.c.ucc_team_destroy(self._handle))


def finish(requests: Sequence[Request], seconds: float, pause: Callable[[float], None] | None = None) -> None:
    """Poll until all are done. `pause` is told now and then how long that has taken, and may raise."""
    library, began = requests[0].team.library, time.monotonic()
    # A rank whose own part is done may still owe its peers an answer.
    contexts, progress = [request.team.context for request in requests], library.c.ucc_context_progress
    waiting = list(requests)
    try:
        for polls in itertools.count(1):
            waiting = [each for each in waiting if library.check(each.status(), each.action) != OK]
            if not waiting:
                break
            for context in contexts:
                progress(context)
            if not polls % _POLLS_BETWEEN_PAUSES:
                if (waited := time.monotonic() - began) > seconds:
                    raise Error(f"UCC could not {waiting[0].action} within {seconds:g} s")
                if pause:
                    pause(waited)
    except BaseException:
        _abandoned.extend(requests)
        raise
    for request in requests:
        request.release()
