"""Keeps each rank's values of the slots, and swaps them in at a hand-over."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from operator import call
from typing import Any

from pgworld.isolation.slots import ABSENT, Slot, Spread, copy_container, same

_ENTRIES, _COMPARED, _CONTENTS, _PRIVATE = _BANKS = range(4)
_ALL_ABSENT = itertools.repeat(ABSENT)
_SPREADING = (Spread.EVERYONE, Spread.RANKS)
_get = dict.get
_exhaust = collections.deque[Any](maxlen=0).extend
Snapshot = dict[Slot, Any]


class Values:
    """One rank's, or the process's, value of every slot. Stale while that party is installed.

    Parties whose values agree share a bank, so a bank is replaced and never changed.
    """

    def __init__(self) -> None:
        self.banks: list[list[Any]] = [[]] * len(_BANKS)


def _bank_of(slot: Slot) -> int:
    if slot.start:
        return _PRIVATE
    if slot.entry:
        return _ENTRIES
    return _COMPARED if slot.container is None else _CONTENTS


class Swapper:
    def __init__(self, ranks: list[Values]) -> None:
        self.process = self.installed = Values()
        self.ranks = ranks
        self._slots: list[list[Slot]] = [[] for _ in _BANKS]
        self._flatten()

    def install(self, values: Values) -> None:
        leaving, arriving = self.installed.banks, values.banks
        self.installed = values
        entries = [*map(_get, self._dicts, self._keys, _ALL_ABSENT)]
        compared = [*map(call, self._compared_readers)]
        private = [*map(call, self._private_readers)]
        wanted_entries, wanted_compared, wanted_contents, _ = arriving
        if entries == wanted_entries and compared == wanted_compared and self._containers == wanted_contents:
            leaving[:] = wanted_entries, wanted_compared, wanted_contents, private
        else:
            leaving[:] = entries, compared, self._copy_contents(leaving[_CONTENTS]), private
            for slots, present, wanted in zip(self._slots[:_PRIVATE], leaving, arriving):
                if present != wanted:
                    _write_differences(slots, present, wanted)
        _exhaust(map(call, self._private_writers, arriving[_PRIVATE]))

    def _copy_contents(self, earlier: list[Any]) -> list[Any]:
        return earlier if self._containers == earlier else [each.copy() for each in self._containers]

    def add(self, *slots: Slot) -> None:
        """Start swapping slots. Their present values count as the process's."""
        added: list[list[Slot]] = [[] for _ in _BANKS]
        for slot in slots:
            added[_bank_of(slot)].append(slot)
        for bank, new in enumerate(added):
            if new:
                self._extend(bank, new)
        self._flatten()

    def _extend(self, bank: int, slots: list[Slot]) -> None:
        self._slots[bank] += slots
        values, starts = [slot.read() for slot in slots], [slot.start for slot in slots if slot.start]
        self.process.banks[bank] = self.process.banks[bank] + values
        for rank in self.ranks:
            own = [*map(call, starts, values)] if starts else values
            rank.banks[bank] = rank.banks[bank] + own
            if starts and rank is self.installed:
                _exhaust(map(call, [slot.write for slot in slots], own))

    def remove(self, slot: Slot) -> None:
        """The process must be installed."""
        bank, index = self._locate(slot)
        for banks in (self._slots, self.process.banks, *(rank.banks for rank in self.ranks)):
            banks[bank] = banks[bank][:index] + banks[bank][index + 1 :]
        self._flatten()

    def clear(self) -> None:
        """Remove every slot. The process must be installed."""
        self._slots = [[] for _ in _BANKS]
        for values in (self.process, *self.ranks):
            values.banks = [[]] * len(_BANKS)
        self._flatten()

    def get(self, slot: Slot, values: Values) -> Any:
        bank, index = self._locate(slot)
        return slot.read() if values is self.installed else values.banks[bank][index]

    def put(self, slot: Slot, values: Values, value: Any) -> None:
        bank, index = self._locate(slot)
        values.banks[bank] = own = values.banks[bank].copy()
        own[index] = value
        if values is self.installed:
            slot.write(value)

    def _locate(self, slot: Slot) -> tuple[int, int]:
        bank = _bank_of(slot)
        return bank, self._slots[bank].index(slot)

    def _flatten(self) -> None:
        """Into plain lists, so that a hand-over is a few loops in C."""
        entries, compared, contents, private = self._slots
        self._spreading = [slot for slot in itertools.chain(*self._slots) if slot.spread in _SPREADING]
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
        generators = {slot: slot.read() for slot in self._slots[_PRIVATE] if slot.is_generator}
        try:
            yield
        finally:
            self.spread(snapshot)
            for slot, state in generators.items():
                slot.write(state)


def _write_differences(slots: list[Slot], present: list[Any], wanted: list[Any]) -> None:
    for slot, before, after in zip(slots, present, wanted):
        if before is not after and before != after:
            slot.write(after)


def _comparable(slot: Slot, value: Any) -> bool:
    return slot.start is None or isinstance(value, dict | list | set)


def _merge(slot: Slot, before: Any, after: Any, theirs: Any) -> Any:
    """Apply the change from `before` to `after` to a third value. Its owner's own changes stay."""
    shapes = {kind for kind in (dict, list, set) if all(isinstance(v, kind) for v in (before, after, theirs))}
    if not shapes or (slot.start is None and slot.container is None):
        unchanged = theirs is before or (_comparable(slot, before) and theirs == before)
        return (slot.start or same)(after) if unchanged else theirs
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
