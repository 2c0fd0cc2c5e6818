"""Holds ranks' output back for a moment, so that what several ranks say alike is shown once."""

import collections
import heapq
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
_QUIET_SECONDS = 0.5
_LONGEST_SECONDS = 3.0
_ECHO_SECONDS = 10.0
_MOST_HELD = 50_000
_MOST_REMEMBERED = 10_000


@dataclass(eq=False, slots=True)
class _Saying:
    """All the held output that has one key."""

    key: Hashable
    joined: float
    """When it last gained a rank."""
    counts: dict[int, int] = field(default_factory=dict)
    next_for: list[int] = field(default_factory=list)
    """The ranks that have nothing earlier held."""


class _Held(NamedTuple, Generic[T]):
    order: int
    time: float
    saying: _Saying
    item: T


class Merger(Generic[T]):
    """Each rank's own order is kept. Between ranks, the order of arrival is, where merging allows."""

    def __init__(self, rank_count: int) -> None:
        self._rank_count = rank_count
        self._queues: dict[int, collections.deque[_Held[T]]] = collections.defaultdict(collections.deque)
        self._sayings: dict[Hashable, _Saying] = {}
        self._shown: collections.OrderedDict[int, set[int]] = collections.OrderedDict()
        """For the hash of each key that was released without some ranks, the ranks that it has had."""
        self._order = itertools.count()

    def add(self, rank: int, key: Hashable, item: T, now: float) -> None:
        saying = self._sayings.get(key) or self._sayings.setdefault(key, _Saying(key, now))
        if rank not in saying.counts:
            saying.joined = now
        saying.counts[rank] = saying.counts.get(rank, 0) + 1
        if not self._queues[rank]:
            saying.next_for.append(rank)
        self._queues[rank].append(_Held(next(self._order), now, saying, item))

    def release(self, now: float | None = None) -> Iterator[tuple[list[int], T]]:
        """Ranks and what they said, as far as it is not worth holding longer. Without `now`, everything."""
        queues = self._queues
        if now is None or sum(map(len, queues.values())) > _MOST_HELD:
            owed = {rank: len(queue) for rank, queue in queues.items() if queue}
        else:
            owed = {rank: count for rank in queues if (count := self._count_due(rank, now))}
        heads = [(queue[0].order, rank) for rank, queue in queues.items() if queue]
        heapq.heapify(heads)
        waiting: list[tuple[int, int]] = []
        while heads or waiting:
            # Ranks may say the same things in different orders. Then the earliest goes without the others.
            forced = not heads
            order, rank = heapq.heappop(heads or waiting)
            if not queues[rank] or queues[rank][0].order != order:
                continue
            _, _, saying, item = queues[rank][0]
            if not forced and len(saying.next_for) < len(saying.counts):
                heapq.heappush(waiting, (order, rank))
                continue
            if not owed and len(self._with_earlier_ranks(saying)) < self._rank_count:
                return
            ranks = self._take(saying)
            for rank in ranks:
                if (left := owed.pop(rank, 0) - 1) > 0:
                    owed[rank] = left
                if queues[rank]:
                    heapq.heappush(heads, (queues[rank][0].order, rank))
            yield ranks, item

    def _count_due(self, rank: int, now: float) -> int:
        queue = self._queues[rank]
        for from_end, (_, time, saying, _) in enumerate(reversed(queue)):
            if now - time < _QUIET_SECONDS:
                continue
            if rank not in self._shown.get(hash(saying.key), (rank,)):
                # The reader has seen this from a faster rank, so it can wait for all the slower ones.
                due = now - time >= _ECHO_SECONDS
            else:
                due = now - saying.joined >= _QUIET_SECONDS or now - time >= _LONGEST_SECONDS
            if due:
                return len(queue) - from_end
        return 0

    def _with_earlier_ranks(self, saying: _Saying) -> set[int]:
        return {*saying.next_for, *self._shown.get(hash(saying.key), ())}

    def _take(self, saying: _Saying) -> list[int]:
        shown = self._with_earlier_ranks(saying)
        ranks, saying.next_for = sorted(saying.next_for), []
        for rank in ranks:
            queue = self._queues[rank]
            queue.popleft()
            if count := saying.counts.pop(rank) - 1:
                saying.counts[rank] = count
            if queue:
                queue[0].saying.next_for.append(rank)
        if not saying.counts:
            del self._sayings[saying.key]
        self._shown.pop(hash(saying.key), None)
        if len(shown) < self._rank_count:
            self._shown[hash(saying.key)] = shown
            if len(self._shown) > _MOST_REMEMBERED:
                self._shown.popitem(last=False)
        return ranks
