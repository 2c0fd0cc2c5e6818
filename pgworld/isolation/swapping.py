"""Keeps each rank's values of the slots, and swaps them in at a hand-over."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from operator import call, setitem
from typing import Any

from pgworld.isolation.slots import ABSENT, Slot, Spread, copy_container

_ENTRIES, _COMPARED, _CONTENTS, _PRIVATE, _MEMORY = _BANKS = range(5)
_ALL_ABSENT = itertools.repeat(ABSENT)
_SPREADING = (Spread.EVERYONE, Spread.RANKS)
_WHOLE = itertools.repeat(slice(None))
_get = dict.get
Snapshot = dict[Slot, Any]


class Values:
    """One rank's, or the process's, value of every slot. Stale while that party is installed."""

    def __init__(self) -> None:
        self.banks: list[list[Any]] = [[] for _ in _BANKS]


def _bank_of(slot: Slot) -> int:
    if slot.start:
        return _PRIVATE if slot.memory is None else _MEMORY
    return _ENTRIES if slot.entry else _COMPARED if slot.container is None else _CONTENTS


class Swapper:
    def __init__(self, ranks: list[Values]) -> None:
        self.process = self.installed = Values()
        self.ranks = ranks
        self._slots: list[list[Slot]] = [[] for _ in _BANKS]
        # Flat lists, so that a hand-over is a few loops in C.
        self._spreading: list[Slot] = []
        self._spreading_readers: list[Callable[[], Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._compared_readers: list[Callable[[], Any]] = []
        self._containers: list[Any] = []
        self._memories: list[Any] = []
        self._private_readers: list[Callable[[], Any]] = []
        self._private_writers: list[Callable[[Any], object]] = []

    def install(self, values: Values) -> None:
        leaving, arriving = self.installed.banks, values.banks
        self.installed = values
        leaving[_ENTRIES] = entries = list(map(_get, self._dicts, self._keys, _ALL_ABSENT))
        leaving[_COMPARED] = compared = list(map(call, self._compared_readers))
        leaving[_PRIVATE] = list(map(call, self._private_readers))
        if self._containers != leaving[_CONTENTS]:
            leaving[_CONTENTS] = [container.copy() for container in self._containers]
        if entries != arriving[_ENTRIES]:
            self._write_differences(_ENTRIES, entries, arriving[_ENTRIES])
        if compared != arriving[_COMPARED]:
            self._write_differences(_COMPARED, compared, arriving[_COMPARED])
        if leaving[_CONTENTS] != arriving[_CONTENTS]:
            self._write_differences(_CONTENTS, leaving[_CONTENTS], arriving[_CONTENTS])
        list(map(call, self._private_writers, arriving[_PRIVATE]))
        list(map(setitem, leaving[_MEMORY], _WHOLE, self._memories))
        list(map(setitem, self._memories, _WHOLE, arriving[_MEMORY]))

    def _write_differences(self, bank: int, present: list[Any], wanted: list[Any]) -> None:
        for slot, before, after in zip(self._slots[bank], present, wanted):
            if before is not after and before != after:
                slot.write(after)

    def add(self, *slots: Slot) -> None:
        """Start swapping slots. Their present values count as the process's."""
        added: list[list[Slot]] = [[] for _ in _BANKS]
        for slot in slots:
            added[_bank_of(slot)].append(slot)
        for bank, new in enumerate(added):
            values = [slot.read() for slot in new]
            self._slots[bank] += new
            self.process.banks[bank] += values
            starts = [slot.start for slot in new if slot.start]
            for rank in self.ranks:
                own = list(map(call, starts, values)) if starts else values
                rank.banks[bank] += own
                if starts and rank is self.installed:
                    list(map(call, [slot.write for slot in new], own))
        self._flatten()

    def remove(self, slot: Slot) -> None:
        """The process must be installed."""
        bank, index = self._locate(slot)
        for values in (self._slots, self.process.banks, *(rank.banks for rank in self.ranks)):
            del values[bank][index]
        self._flatten()

    def get(self, slot: Slot, values: Values) -> Any:
        bank, index = self._locate(slot)
        return slot.read() if values is self.installed else values.banks[bank][index]

    def put(self, slot: Slot, values: Values, value: Any) -> None:
        bank, index = self._locate(slot)
        values.banks[bank][index] = value
        if values is self.installed:
            slot.write(value)

    def _locate(self, slot: Slot) -> tuple[int, int]:
        bank = _bank_of(slot)
        return bank, self._slots[bank].index(slot)

    def _flatten(self) -> None:
        entries, compared, contents, private, memory = self._slots
        self._memories = [slot.memory for slot in memory]
        everyone = (*entries, *compared, *contents, *private)
        self._spreading = [slot for slot in everyone if slot.spread in _SPREADING]
        self._spreading_readers = [slot.read for slot in self._spreading]
        self._dicts = [slot.entry[0] for slot in entries if slot.entry]
        self._keys = [slot.entry[1] for slot in entries if slot.entry]
        self._compared_readers = [slot.read for slot in compared]
        self._containers = [slot.container for slot in contents]
        self._private_readers = [slot.read for slot in private]
        self._private_writers = [slot.write for slot in private]

    def snapshot(self) -> Snapshot:
        snapshot = dict(zip(self._spreading, map(call, self._spreading_readers)))
        for slot in self._slots[_PRIVATE]:
            if slot in snapshot:
                snapshot[slot] = copy_container(snapshot[slot])
        return snapshot

    def spread(self, snapshot: Snapshot) -> None:
        """Pass on to everyone else what the installed party has changed since `snapshot`."""
        for slot, before in snapshot.items():
            after = slot.read()
            if after is before or (_comparable(slot, before) and after == before):
                continue
            for values in [*self.ranks, self.process] if slot.spread is Spread.EVERYONE else self.ranks:
                if values is not self.installed:
                    theirs = self.get(slot, values)
                    self.put(slot, values, _merge(slot, before, after, theirs))

    @contextlib.contextmanager
    def on_behalf_of_all(self) -> Iterator[None]:
        """For work that one rank does once for the whole process, such as importing a shared module."""
        snapshot = self.snapshot()
        # Only the first rank to import would have drawn from its generators.
        generators = {slot: slot.read() for slot in self._slots[_MEMORY]}
        try:
            yield
        finally:
            self.spread(snapshot)
            for slot, state in generators.items():
                slot.write(state)


def _comparable(slot: Slot, value: Any) -> bool:
    return slot.start is None or isinstance(value, dict | list | set)


def _merge(slot: Slot, before: Any, after: Any, theirs: Any) -> Any:
    """Apply the change from `before` to `after` to a third value. Its owner's own changes stay."""
    shapes = {kind for kind in (dict, list, set) if all(isinstance(v, kind) for v in (before, after, theirs))}
    if not shapes or (slot.start is None and slot.container is None):
        unchanged = theirs is before or (_comparable(slot, before) and theirs == before)
        return (slot.start(after) if slot.start else after) if unchanged else theirs
    merged = theirs if slot.start else theirs.copy()
    if dict in shapes:
        for key in before.keys() - after.keys():
            merged.pop(key, None)
        for key, value in after.items():
            if key not in before or before[key] != value:
                merged[key] = value
    elif set in shapes:
        merged.difference_update(before - after)
        merged.update(after - before)
    else:
        merged[:] = [item for item in merged if item in after or item not in before]
        for position, item in enumerate(after):
            if item not in before and item not in merged:
                merged.insert(position, item)
    return merged
