"""Finds the records that belong together: the parts of one collective, or a send and its receive."""

import collections
from collections.abc import Sequence
from typing import Any

from pgworld.trace.records import Record


class GroupNumbers:
    """Numbers the sets of members. Hashing thousands of ranks anew for each record would be slow."""

    def __init__(self) -> None:
        self._by_identity: dict[int, int] = {}
        self._by_value: dict[tuple[int, ...], int] = {}

    def __call__(self, record: Record) -> int:
        number = self._by_identity.get(id(record.members))
        if number is None:
            number = self._by_value.setdefault(record.members, len(self._by_value))
            self._by_identity[id(record.members)] = number
        return number


def match(records: Sequence[Record], cut_short: bool = False) -> list[list[int]]:
    """Sets of indices into `records`, in the order in which they began. A send comes before its receive.

    If the start of the trace was `cut_short`, the messages of its first run are paired from the end.
    """
    number_of = GroupNumbers()
    rounds: dict[Any, list[dict[int, int]]] = collections.defaultdict(list)
    channels: dict[Any, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for index, record in enumerate(records):
        group = (record.run, record.group, number_of(record))
        if record.op == "send":
            channels[group, record.rank, record.peer, record.tag][0].append(index)
        elif record.op == "recv":
            channels[group, record.peer, record.rank, record.tag][1].append(index)
        else:
            # Two groups can have one name and the same members, so a number may come round again.
            alike = rounds[group, record.sequence_number]
            for parts in alike:
                if record.rank not in parts:
                    parts[record.rank] = index
                    break
            else:
                alike.append({record.rank: index})
    matched = [list(parts.values()) for alike in rounds.values() for parts in alike]
    for ((run, *_), *_), (sends, receives) in channels.items():
        if cut_short and run == records[0].run:
            sends, receives = sends[::-1], receives[::-1]
        paired = min(len(sends), len(receives))
        matched += map(list, zip(sends, receives))
        matched += ([index] for index in sends[paired:] + receives[paired:])
    return sorted(matched, key=min)
