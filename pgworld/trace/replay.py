"""Replays a trace as if each rank had a processor to itself and messages took no time.

Ranks take turns, so the wall clock cannot say who would wait for whom. Each rank's own working time can.
"""

import collections
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pgworld.trace.matching import match
from pgworld.trace.records import Record

if TYPE_CHECKING:
    from pgworld.trace.trace import Trace

_ISSUE, _PERFORM, _WAIT, _END = range(4)
"""To perform a call is to issue it and wait for it at once."""
_OUTLIER = 3
"""Warm-up is cut to this many times the longest ordinary stretch of work."""
_NEGLIGIBLE = 1e-4
_Step = tuple[float, int, int]
"""Seconds of work, then what the rank did, and the index of the record that it did it to."""
Span = tuple[float, float]


@dataclass
class Replay:
    """Times are seconds from the start."""

    matched: list[list[int]]
    issued: list[float]
    """When each record's call was made."""
    completed: list[float]
    """When the last rank arrived for it."""
    taken: list[float]
    """When the rank went on from waiting for it, or 0 if it never waited."""
    work: dict[int, list[Span]] = field(default_factory=lambda: collections.defaultdict(list))
    waited_from: dict[int, float] = field(default_factory=dict)
    """By record: when the rank began to wait, if it had to."""
    shortened: dict[int, list[Span]] = field(default_factory=lambda: collections.defaultdict(list))
    """The spans of work that stand for warm-up."""
    really: dict[int, list[float]] = field(default_factory=lambda: collections.defaultdict(list))
    """How long each of those took."""
    duration: float = 0.0

    def idle(self, rank: int) -> float:
        worked = sum(end - start for start, end in self.work[rank])
        return max(0.0, 1 - worked / self.duration) if self.duration else 0.0


def replay(trace: "Trace", trim: bool = True, smooth: bool = False) -> Replay:
    """With `trim`, the set-up that all ranks share is left out, and warm-up is shortened."""
    records = trace.records
    matched = match(records, bool(trace.dropped))
    count = len(records)
    result = Replay(matched, [0.0] * count, [], [0.0] * count)
    player = _Player(result)
    runs: dict[int, dict[int, list[_Step]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, record in enumerate(records):
        marks = runs[record.run][record.rank]
        issued, waited = record.busy_before, record.busy_before_wait
        marks.append((issued, index, _PERFORM if waited is not None and waited <= issued else _ISSUE))
        if waited is not None and waited > issued:
            marks.append((waited, index, _WAIT))
    firsts = _firsts(records) if trim else set()
    for run, by_rank in sorted(runs.items()):
        steps = {rank: _steps(marks, trace.worked.get((run, rank))) for rank, marks in by_rank.items()}
        if trim or (trace.dropped and run == records[0].run):
            _skip_shared_start(steps)
        if smooth:
            steps = {rank: _smoothed(own, records) for rank, own in steps.items()}
        player.play(steps, _warm_up(steps, firsts) if trim else {})
    result.completed = [player.latest[number] for number in player.round_of]
    return result


def _steps(marks: list[tuple[float, int, int]], worked: float | None) -> list[_Step]:
    marks.sort()
    if worked is not None and worked > marks[-1][0]:
        marks.append((worked, -1, _END))
    return [
        (busy - before, action, index)
        for (before, _, _), (busy, index, action) in itertools.pairwise([(0.0, 0, 0), *marks])
    ]


def _skip_shared_start(steps: dict[int, list[_Step]]) -> None:
    shared = min(own[0][0] for own in steps.values())
    for own in steps.values():
        own[0] = (own[0][0] - shared, *own[0][1:])


def _smoothed(steps: list[_Step], records: Sequence[Record]) -> list[_Step]:
    """Work between the same two kinds of call is taken to be the same work."""

    def what(step: _Step) -> Any:
        record = records[step[2]]
        return None if step[1] == _END else (step[1], record.op, record.peer, record.line, record.bytes)

    keys = list(itertools.pairwise([None, *map(what, steps)]))
    alike = collections.defaultdict(list)
    for key, step in zip(keys, steps):
        alike[key].append(step[0])
    medians = {key: statistics.median_low(seconds) for key, seconds in alike.items()}
    return [(medians[key], action, index) for key, (_, action, index) in zip(keys, steps)]


def _firsts(records: Sequence[Record]) -> set[int]:
    """Caches and libraries are warmed by whichever rank first comes to a call. A later one is truly slow."""
    backwards = zip(range(len(records) - 1, -1, -1), reversed(records))
    return set({(r.op, r.file, r.line, (r.peer or 0) > r.rank): index for index, r in backwards}.values())


def _warm_up(steps: dict[int, list[_Step]], firsts: set[int]) -> dict[int, float]:
    """By record, the most that the work before it may take."""
    longest = {
        rank: max((s for s, action, index in own if action > _PERFORM or index not in firsts), default=0.0)
        for rank, own in steps.items()
    }
    usual = max(statistics.median_low(max(own)[0] for own in steps.values()), _NEGLIGIBLE)
    return {
        index: _OUTLIER * max(usual, longest[rank])
        for rank, own in steps.items()
        for index in firsts.intersection(index for _, _, index in own)
    }


class _Player:
    def __init__(self, result: Replay) -> None:
        self.result = result
        self.round_of = [0] * len(result.issued)
        for number, parts in enumerate(result.matched):
            for index in parts:
                self.round_of[index] = number
        self.missing = list(map(len, result.matched))
        self.latest = [0.0] * len(result.matched)

    def play(self, steps: dict[int, list[_Step]], limits: dict[int, float]) -> None:
        """One run, which begins when the one before it has ended."""
        result, round_of, missing, latest = self.result, self.round_of, self.missing, self.latest
        clocks = dict.fromkeys(steps, result.duration)
        left = {rank: iter(own) for rank, own in steps.items()}
        ready = [(rank, -1) for rank in steps]
        blocked: dict[int, list[tuple[int, int]]] = {}
        while ready or blocked:
            if not ready:  # The run deadlocked, or the trace is only a part of it.
                ready = blocked.pop(next(iter(blocked)))
            rank, awaited = ready.pop()
            now, work = clocks[rank], result.work[rank]
            resumed = [(0.0, _END, awaited)] if awaited >= 0 else []
            for seconds, action, index in itertools.chain(resumed, left[rank]):
                if index in limits and action <= _PERFORM and seconds > limits[index]:
                    work.append((now, now := now + limits[index]))
                    result.shortened[rank].append(work[-1])
                    result.really[rank].append(seconds)
                elif seconds > 0:
                    work.append((now, now := now + seconds))
                if index < 0:
                    continue
                number = round_of[index]
                if action <= _PERFORM:
                    result.issued[index] = now
                    if now > latest[number]:
                        latest[number] = now
                    missing[number] -= 1
                    if not missing[number]:
                        ready += blocked.pop(number, ())
                if action == _ISSUE:
                    continue
                if action != _END and missing[number]:
                    blocked.setdefault(number, []).append((rank, index))
                    break
                if latest[number] > now:
                    result.waited_from[index], now = now, latest[number]
                result.taken[index] = now
            clocks[rank] = now
        result.duration = max(clocks.values())
