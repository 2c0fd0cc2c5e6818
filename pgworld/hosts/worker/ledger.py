"""Numbers a rank's calls, and checks each against its peers' before the backend sees it.

No rank waits for another here. Each posts its call and reads those posted before, so of two ranks that
disagree, the later one stops. That is in time, since a backend moves data only when both ends are ready.
"""

import collections
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from pgworld.collectives import checks, recording
from pgworld.collectives.call import Call
from pgworld.errors import MismatchError
from pgworld.hosts.worker import notices
from pgworld.hosts.worker.notices import Board, Label, Notice
from pgworld.options import Options
from pgworld.scheduler import Unwind
from pgworld.source import Site

_LEAVING = b"-"
_MOST_NOTICES = 4096
_MOST_RECENT = 64
_SECONDS_FOR_LATECOMERS = 0.5


class Entry(NamedTuple):
    """A call is the `turn`th of its rank in `channel`, and matches the calls of others that are too."""

    line: bytes
    sequence_number: int
    channel: str
    turn: int


def channel_of(label: Label, source: int | None, destination: int, tag: int) -> str:
    return f"{label.key}:{source}>{destination}:{tag}"


def find_mismatch(calls: list[Call]) -> MismatchError | None:
    calls = sorted(calls, key=lambda call: (call.op == "recv", call.rank))
    return checks.disagreement(calls) or checks.flow_mismatch(calls, False)


@functools.lru_cache(maxsize=16384)
def _agree(mine: bytes, theirs: bytes) -> bool:
    return find_mismatch([notices.read(line).call() for line in {mine, theirs}]) is None


class Ledger:
    """`dispute` is given the entries of a round that cannot go ahead, and ends the run."""

    def __init__(self, options: Options, board: Board, dispute: Callable[[list[Entry]], NoReturn]) -> None:
        self.options, self._board, self._dispute = options, board, dispute
        self.epoch = self.run = self.issued = 0
        self.clock_origin = 0.0
        self.turns: dict[str, int] = {}
        self.entries: collections.OrderedDict[Call, Entry] = collections.OrderedDict()
        """The latest calls that the rank has not seen complete."""
        self.waiting: dict[int, Entry | None] = {}
        """By thread: what it waits for, or None if the program gave that wait a timeout."""
        self.enqueued: collections.deque[Entry] = collections.deque(maxlen=_MOST_RECENT)
        """The latest calls for which a GPU's stream waits in the thread's place."""
        self.polled: tuple[Entry, float] | None = None
        """The call that `is_completed` last said no to, and when."""
        self.stopping = False
        """The run has failed, and this rank is being unwound."""
        self.connecting: set[int] = set()
        """Threads that are making a group. Unwinding one would strand its peers inside the backend."""
        self.recorders: list[list[Call]] = []
        self._trace: collections.deque[tuple[Call, bytes]] = collections.deque(maxlen=options.trace_limit)
        self._lines: dict[Any, tuple[bytes, Site]] = {}
        self._lock = threading.RLock()

    def start_over(self, epoch: int) -> None:
        self.epoch = epoch
        self.turns.clear()
        self.entries.clear()
        self.enqueued.clear()
        self.polled = None

    def issue(self, call: Call, label: Label) -> Entry:
        member = call.member
        with self._lock:
            if call.point_to_point:
                member.messages = call.sequence_number = member.messages + 1
                ends = (member.rank, call.peer) if call.op == "send" else (call.peer, member.rank)
                channel, size = channel_of(label, *ends, call.tag), 2  # type: ignore[call-arg]
            else:
                member.collectives += 1
                call.sequence_number = member.collectives - member.counted_from
                channel, size = label.key, len(label.ranks)
            line = self._line(call, label)
            call.issued_at = now = time.perf_counter()
            call.busy_before, call.run = now - self.clock_origin, self.run
            if self.options.trace_data:
                call.before = recording.copies_of(call.inputs)
            self.issued += 1
            self._trace.append((call, line))
            for recorder in self.recorders:
                recorder.append(call)
            if call.op == "recv" and call.peer is None:
                entry = Entry(line, call.sequence_number, channel, 0)
            else:
                entry = self._post(line, call.sequence_number, channel, size)
            self.entries[call] = entry
            if len(self.entries) > _MOST_RECENT:
                self.entries.popitem(last=False)
        return entry

    def received_from(self, call: Call, label: Label, source: int) -> None:
        """A receive from any rank takes its turn once its sender is known."""
        with self._lock:
            call.peer = source
            channel = channel_of(label, source, call.member.rank, call.tag)
            self._post(self._line(call, label), call.sequence_number, channel, 2)

    def _line(self, call: Call, label: Label) -> bytes:
        site = call.site
        key = (label.key, call.op, call.peer, call.tag, id(site.code), site.line, len(site.through))
        key += (repr(call.signature),)  # type: ignore[assignment]
        if key not in self._lines:
            if len(self._lines) >= _MOST_NOTICES:
                self._lines.clear()
            self._lines[key] = Notice.write(call, label), site  # Keeping the site keeps the id its own.
        return self._lines[key][0]

    def _key(self, channel: str, turn: int) -> str:
        return f"{self.epoch}.{channel}.{turn}"

    def _post(self, line: bytes, sequence_number: int, channel: str, size: int) -> Entry:
        turn = self.turns.get(channel, 0) + 1
        key = self._key(channel, turn)
        lines = self._board.post(key, line)
        self.turns[channel] = turn
        if not all([_agree(line, other) for other in lines]):  # noqa: C419 - a list is quicker
            self._end_with(Entry(line, sequence_number, channel, turn), size)
        if len(lines) == size and lines[-1] == line:
            self._board.remove(self._key(channel, turn - 1))  # Every member has read that by now.
        return Entry(line, sequence_number, channel, turn)

    def _end_with(self, entry: Entry, size: int) -> NoReturn:
        deadline = time.monotonic() + _SECONDS_FOR_LATECOMERS
        for lines in self._watch(entry):
            if len(lines) >= size or time.monotonic() > deadline:
                break
        self._dispute([entry._replace(line=line) for line in lines if line != _LEAVING])

    def _watch(self, entry: Entry) -> Iterator[list[bytes]]:
        for count in itertools.count(1):
            yield self._board.lines(self._key(entry.channel, entry.turn))
            time.sleep(min(count * 0.0002, 0.02))

    def meet(self, call: Call, label: Label, series: str) -> str:
        """For `new_group`: wait for the members, where a backend would wait for good. Returns a key for it.

        Once this returns on one member it does on all, and they must all go on to connect.
        """
        ranks, channel = call.members or (), f"new:{series}"
        self.turns[channel] = turn = self.turns.get(channel, 0) + 1
        entry, key = Entry(Notice.write(call, label), 0, channel, turn), self._key(channel, turn)

        def is_agreed(lines: list[bytes]) -> bool:
            """All read the lines in one order, so all find the same."""
            missing = set(ranks)
            for claim in map(notices.read, itertools.takewhile(_LEAVING.__ne__, lines)):
                if claim.members != ranks:
                    self._end_with(entry, len(label.ranks))
                missing.discard(claim.rank)
                if not missing and call.rank in ranks:
                    return True
            return call.rank not in ranks

        def await_members() -> None:
            for lines in self._watch(entry):
                if is_agreed(self._board.post(key, _LEAVING) if (leaving := self.stopping) else lines):
                    return
                if leaving:
                    raise Unwind

        # Each rank making a group of only itself works on real backends, whatever the others name.
        if ranks != (call.rank,):
            self._board.post(key, entry.line)
            self.wait(entry, await_members)
        return f"{self._key(series, turn)}.{ranks[0]}"

    def wait(self, entry: Entry | None, block: Callable[[], Any]) -> Any:
        thread, began = threading.get_ident(), time.perf_counter()
        try:
            self.waiting[thread] = entry
            return block()
        finally:
            self.waiting.pop(thread, None)
            self.clock_origin += time.perf_counter() - began

    def settle(self, call: Call) -> None:
        self.entries.pop(call, None)
        if self.options.trace_data and call.outputs:
            call.after = recording.copies_of(call.outputs)
        call.done = True
        call.release()

    def take_trace(self) -> tuple[list[tuple[Any, ...]], int]:
        """The calls since this was last asked, for the trace, and how many there were in all."""
        with self._lock:
            calls, count = list(self._trace), self.issued
            self._trace.clear()
            self.issued = 0
        for call, _ in calls if self.options.trace_data else ():
            self.settle(call)
        to_wall_clock = time.time() - time.perf_counter()
        return [
            (
                *(call.issued_at + to_wall_clock, line, call.sequence_number, call.peer, call.run),
                *(call.busy_before, call.busy_before_wait, call.before, call.after),
            )
            for call, line in calls
        ], count
