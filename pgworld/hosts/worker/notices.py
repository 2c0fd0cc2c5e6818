"""What ranks tell each other about their calls, and the board on which they post it."""

import base64
import contextlib
import functools
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from pgworld.collectives import reports
from pgworld.collectives.call import Call, Signature
from pgworld.collectives.groups import Group
from pgworld.source import Site

_TELLING_FRAMES = {name for name, _, _ in reports.REMEDIES}


class Label(NamedTuple):
    """A group. `key` is the same on all of its ranks, and no other group of the world has it."""

    key: str
    name: str
    title: str
    ranks: Sequence[int]


class _Code(NamedTuple):
    co_filename: str
    co_name: str


def portable(site: Site) -> Any:
    """The site with no code objects, and only the frames that a report can use."""
    through = [
        _Code(code.co_filename, code.co_name) for code in site.through if code.co_name in _TELLING_FRAMES
    ]
    code = site.code and _Code(site.code.co_filename, site.code.co_name)
    return Site(code, site.line, tuple(through))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def group_of(label: Label) -> Group:
    endpoints: Any = {rank: SimpleNamespace(rank=rank) for rank in label.ranks}
    return Group(label.name, label.title, label.ranks, endpoints)


@dataclass(frozen=True)
class Notice:
    """A call without its tensors and its number. It travels as one line of text."""

    rank: int
    label: Label
    op: str
    signature: Signature
    peer: int | None
    tag: int
    members: tuple[int, ...] | None
    site: Site

    @staticmethod
    def write(call: Call, label: Label) -> bytes:
        facts = (call.op, call.signature, call.peer, call.tag, call.members, portable(call.site))
        return base64.b64encode(pickle.dumps(Notice(call.rank, label, *facts)))

    def call(self, sequence_number: int = 0) -> Call:
        """The call again, as far as checks, reports and the trace need it."""
        call = Call(self.op, group_of(self.label).member(self.rank), "", [], [])
        call.signature, call.peer, call.tag = self.signature, self.peer, self.tag
        call.members, call.site, call.sequence_number = self.members, self.site, sequence_number
        return call


@functools.lru_cache(maxsize=8192)
def read(line: bytes) -> Notice:
    return pickle.loads(base64.b64decode(line))


class Board(Protocol):
    def post(self, key: str, line: bytes) -> list[bytes]:
        """Add a line, and return all that are there. Of any two ranks, one sees the other's."""

    def lines(self, key: str) -> list[bytes]:
        """Only for a key that this rank has posted to."""

    def remove(self, key: str) -> None: ...


class StoreBoard:
    """Between machines. A post takes one round trip."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def post(self, key: str, line: bytes) -> list[bytes]:
        self._store.append(key, line + b"\n")
        return self.lines(key)

    def lines(self, key: str) -> list[bytes]:
        return self._store.get(key).split()

    def remove(self, key: str) -> None:
        self._store.delete_key(key)


class FolderBoard:
    """On one machine, appending to a file in memory wakes no other process, as a store's server must."""

    def __init__(self, folder: str) -> None:
        self._prefix = os.path.join(folder, "")

    def post(self, key: str, line: bytes) -> list[bytes]:
        file = os.open(self._prefix + key, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.write(file, line + b"\n")
            return os.pread(file, os.lseek(file, 0, os.SEEK_CUR), 0).split()
        finally:
            os.close(file)

    def lines(self, key: str) -> list[bytes]:
        with open(self._prefix + key, "rb") as file:
            return file.read().rpartition(b"\n")[0].split()

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._prefix + key)
