"""Gives each rank its own copy of what reaches it from outside.

A variable stays where it is, and its value is swapped at each hand-over. So functions and classes need no
copying, and see the running rank's value wherever they were defined.
"""

import sys
from collections.abc import Sequence, Set
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from pgworld.errors import UsageError
from pgworld.isolation.changes import Snapshot
from pgworld.isolation.copies import Survey
from pgworld.isolation.rank import RankState
from pgworld.isolation.reach import Place, Reach, home_of
from pgworld.isolation.slots import Slot

if TYPE_CHECKING:
    from pgworld.isolation.world_state import Isolation


@dataclass
class _Binding:
    place: Place
    snapshot: Snapshot
    slot: Slot | None
    """None in the ranks' namespace, which is swapped whole."""
    outdated: bool = False

    @property
    def survey(self) -> Survey:
        return self.snapshot.survey


class Bindings:
    def __init__(self, isolation: "Isolation") -> None:
        self._isolation = isolation
        self._bound: dict[tuple[int, str], _Binding] = {}
        # These last, so that an optimizer that arrives in a later run finds its model's copy.
        self._copies: dict[RankState, dict[int, Any]] = {rank: {} for rank in isolation.ranks}
        self.largest_bytes = 0

    def prepare(
        self, values: Sequence[Any], code: Sequence[CodeType], ranks: Sequence[RankState]
    ) -> list[list[Any]]:
        """Bind what `values` and `code` can reach, and return each rank's version of `values`.

        The process's state is installed.
        """
        self._drop_dead_closures()
        namespace = self._isolation.namespace
        shadowed = namespace.set_by_all()
        self._forget_outdated()
        reach = Reach(
            skip=lambda place: place.holder is namespace.shared and place.name in shadowed,
            home=home_of(values[0]) if values else None,
            surveyed={key: binding.survey for key, binding in self._bound.items() if not binding.outdated},
        )
        surveys = [reach.value(value) for value in values]
        for piece in code:
            reach.code(piece, self._isolation.namespace.shared)
        reach.finish()
        in_this_run = list(reach.places)
        for binding in self._bound.values():
            reach.place(binding.place)
        reach.finish()
        self._bind(reach)
        hidden_from_ranks = [key for key, binding in self._bound.items() if binding.outdated]
        self._drop(hidden_from_ranks)

        # An argument is copied afresh for each call, unless the same call also reaches it by name.
        named = {
            key for place in in_this_run if place in self._bound for key in self._bound[place].survey.copied
        }
        versions = []
        for rank in ranks:
            copies = {key: self._copies[rank][key] for key in named & self._copies[rank].keys()}
            versions.append(
                [
                    self.copy(survey, copies, "an argument")
                    if survey.owned or id(survey.root) in named
                    else survey.root
                    for survey in surveys
                ]
            )
        return versions

    def extend(self, code: CodeType | None, package: str, module: ModuleType | None = None) -> None:
        """During a run: bind what newly found code can reach in shared modules, such as `module`."""
        if code is None:
            return
        private = {
            id(vars(sys.modules[name])) for name in self._isolation.imports.private if name in sys.modules
        }
        private.add(id(self._isolation.namespace.shared))
        reach = Reach(skip=lambda place: place.key in self._bound or self._is_in(place, private))
        reach.code(code, None, package)
        reach.module(module)
        reach.finish()
        self._bind(reach)

    def _is_in(self, place: Place, scopes: set[int]) -> bool:
        return (
            id(place.holder) in scopes
            or getattr(place.holder, "__module__", None) in self._isolation.imports.private
        )

    def _bind(self, reach: Reach) -> None:
        namespace, swapper = self._isolation.namespace, self._isolation.swapper
        changed = [
            (place, survey)
            for key, (place, survey) in reach.places.items()
            if (binding := self._bound.get(key)) is None
            or binding.outdated
            or survey.root is not binding.survey.root
        ]

        copied = {
            key
            for place, survey in reach.places.values()
            if _is_copied(place, survey)
            for key in survey.copied
        }
        for place, survey in changed:
            own = _is_copied(place, survey) or id(survey.root) in copied
            if not (own or place.key in reach.assigned or place.key in self._bound):
                continue
            values = [
                self.copy(survey, self._copies[rank], place.label) if own else survey.root
                for rank in self._copies
            ]
            binding = self._bound.get(place.key)
            slot = binding.slot if binding else None
            if place.holder is namespace.shared:
                namespace.lend(place.name, survey.root, values)
            else:
                if slot is None:
                    swapper.add(slot := place.slot())
                for rank, value in zip(self._copies, values):
                    swapper.put(slot, rank.values, value)
            snapshot = Snapshot(survey, inside_too=place.holder is not namespace.shared)
            self._bound[place.key] = _Binding(binding.place if binding else place, snapshot, slot)
        if changed:
            self._forget_unused()

    def _forget_outdated(self) -> None:
        """Other copies stay, so a model keeps its training when the caller alters its optimizer."""
        outdated = {key for binding in self._bound.values() for key in binding.snapshot.outdated()}
        for binding in self._bound.values():
            binding.outdated = id(binding.survey.root) in outdated
        self._forget(outdated)

    def _forget(self, keys: Set[int]) -> None:
        for copies in self._copies.values():
            for key in keys:
                copies.pop(key, None)

    def copy(self, survey: Survey, copies: dict[int, Any], label: str) -> Any:
        self.largest_bytes = max(self.largest_bytes, survey.largest_bytes)
        try:
            return survey.copy(copies)
        except Exception as error:
            if not survey.owned:
                return survey.root
            raise UsageError(
                f"cannot give each rank its own copy of {label}, a {type(survey.root).__name__}: {error}\n"
                "Create it inside the rank instead."
            ) from None

    def _drop_dead_closures(self) -> None:
        # The place's reference and the argument's are all that is left of a function that has gone.
        local = [(key, binding.place) for key, binding in self._bound.items() if binding.place.local]
        self._drop([key for key, place in local if sys.getrefcount(place.holder) <= 2])

    def _drop(self, keys: list[tuple[int, str]]) -> None:
        for key in keys:
            if slot := self._bound.pop(key).slot:
                self._isolation.swapper.remove(slot)
        if keys:
            self._forget_unused()

    def _forget_unused(self) -> None:
        # An id means something only while its object is kept alive by a survey.
        in_use = {key for binding in self._bound.values() for key in binding.survey.copied}
        self._forget(next(iter(self._copies.values())).keys() - in_use)


def _is_copied(place: Place, survey: Survey) -> bool:
    return bool(survey.owned) or (not place.like_argument and survey.is_mutable)
