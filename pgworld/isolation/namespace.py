"""The variables of `World.exec` and of notebook cells.

All ranks run in one dict, whose contents are swapped. When that dict is a notebook's own, functions and
classes from plain cells therefore see the variables of whichever rank calls them.
"""

from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from operator import call
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from pgworld.isolation.rank import RankState
from pgworld.isolation.slots import ABSENT, Slot, Spread

if TYPE_CHECKING:
    from pgworld.isolation.world_state import Isolation


def starting_names(rank: int, size: int) -> dict[str, Any]:
    return {"rank": rank, "world_size": size, "torch": torch, "dist": dist}


class Recorder(MutableMapping[str, Any]):
    """A cell's locals. Comparing values would miss a rank setting a name to what it already was."""

    def __init__(self, variables: dict[str, Any], written: set[str]) -> None:
        self._variables, self._written = variables, written

    def __getitem__(self, name: str) -> Any:
        return self._variables[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._written.add(name)
        self._variables[name] = value

    def __delitem__(self, name: str) -> None:
        self._written.discard(name)
        del self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)


class Namespace:
    def __init__(self, isolation: "Isolation", size: int, shared: dict[str, Any] | None) -> None:
        self._isolation, self._size = isolation, size
        self.shared = {"__name__": "__main__"} if shared is None else shared
        self._slot: Slot | None = None
        self._lent: dict[str, tuple[Any, list[Any]]] = {}
        self._given: dict[RankState, dict[str, Any]] = {}
        self._written: dict[RankState, set[str]] = {}

    def open(self) -> Slot:
        """Start swapping. A world that never uses its namespace does not pay for it."""
        if self._slot is None:
            self._slot = Slot(self.shared.copy, self._replace, lambda _: {}, Spread.NOBODY)
            self._isolation.swapper.add(self._slot)
            for rank in self._isolation.ranks:
                names = starting_names(rank.rank, self._size)
                self._given[rank], self._written[rank] = {}, set(names)
                self.variables(rank).update(names)
            self.refresh()
        return self._slot

    def _replace(self, variables: dict[str, Any]) -> None:
        # One call into C, so that no other thread can find the dict empty.
        steps: list[Callable[[], None]] = [self.shared.clear, partial(self.shared.update, variables)]
        list(map(call, steps))

    def variables(self, rank: RankState) -> dict[str, Any]:
        return self._isolation.swapper.get(self._slot or self.open(), rank.values)

    def lend(self, name: str, original: Any, copies: list[Any]) -> None:
        """While the shared `name` is `original`, ranks that have not set it see their entry of `copies`."""
        self._lent[name] = original, copies

    def refresh(self) -> None:
        """Before a run: pass on the shared names that ranks have not set for themselves."""
        if self._slot is None:
            return
        lent = {
            name: copies for name, (was, copies) in self._lent.items() if self.shared.get(name, self) is was
        }
        for index, rank in enumerate(self._isolation.ranks):
            own = self.own(rank)
            self._given[rank] = given = self.shared | {name: copies[index] for name, copies in lent.items()}
            self._isolation.swapper.put(self._slot, rank.values, given | own)

    def own(self, rank: RankState) -> dict[str, Any]:
        """The variables that the rank has set."""
        variables, given, written = self.variables(rank), self._given[rank], self._written[rank]
        written.update(name for name, value in variables.items() if given.get(name, ABSENT) is not value)
        written.discard("__builtins__")
        return {name: variables[name] for name in written if name in variables}

    def set_by_all(self) -> set[str]:
        """Names whose shared value no rank can see."""
        return set.intersection(*map(set, map(self.own, self._written))) if self._written else set()

    def assign(self, rank: RankState, name: str, value: Any) -> None:
        self.variables(rank)[name] = value
        self._written[rank].add(name)

    def delete(self, rank: RankState, name: str) -> None:
        self.variables(rank).pop(name, None)
        self._written[rank].discard(name)

    def evaluate(self, rank: RankState, code: CodeType) -> Any:
        return eval(code, self.shared, Recorder(self.shared, self._written[rank]))
