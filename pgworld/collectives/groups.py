"""Groups as the whole world sees them, and each rank's part in them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pgworld.collectives.backend import Communicator, StandIn
from pgworld.collectives.call import Call, Signature
from pgworld.isolation.rank import RankState
from pgworld.scheduler import holding_turn

if TYPE_CHECKING:
    from pgworld.collectives.exchange import Exchange
    from pgworld.collectives.races import Watch

FORMING = 0
"""Stands for a sequence number in the round that makes a group."""


class Endpoint:
    """One rank's side of the exchange."""

    def __init__(self, exchange: "Exchange", owner: RankState) -> None:
        self.exchange, self.owner, self.rank = exchange, owner, owner.rank
        self.groups_made: dict[Any, int] = {}
        self.process_groups: list[Any] = []
        self.initialised_itself = False
        self.watches: dict[Call, Watch] = {}
        """Asynchronous calls that the rank has not yet seen complete."""
        self.works: list[Any] = []
        self.sweep_at = 0
        self.recorders: list[list[Call]] = []


class Member:
    def __init__(self, group: "Group", endpoint: Endpoint, rank: int, index: int) -> None:
        self.group, self.endpoint = group, endpoint
        self.rank = rank
        self.index = index
        """The place among the members that really run."""
        self.collectives = 0
        self.counted_from = 0
        self.messages = 0
        self.sends: list[Call] = []
        """Unmatched sends to this member."""
        self.receives: list[Call] = []
        self.coalescing: list[Any] | None = None
        self.destroyed = False


@dataclass(frozen=True, slots=True)
class Agreement:
    """What the checks found of a round. It holds for every round with these signatures."""

    signatures: list[Signature]
    plain: bool = False
    """The tensors can go to the backend as they are."""
    large: bool = False
    sparse: bool = False
    on_gpu: bool = False


_UNCHECKED = Agreement([])
_MOST_AGREEMENTS = 8


class Round:
    """The calls of one collective in the order of the group, or a send and its receive."""

    __slots__ = ("agreement", "calls", "missing")

    def __init__(self, calls: list[Any], missing: int) -> None:
        self.calls, self.missing, self.agreement = calls, missing, _UNCHECKED

    def arrived(self) -> list[Call]:
        return [call for call in self.calls if call is not None]


class Group:
    def __init__(self, name: str, title: str, ranks: Sequence[int], endpoints: dict[int, Endpoint]) -> None:
        self.name = name
        self.title = title
        """For messages, such as "the default group"."""
        self.ranks = tuple(ranks)
        self.rank_of = {rank: place for place, rank in enumerate(ranks)}
        running = [rank for rank in ranks if rank in endpoints]
        self.members = [
            Member(self, endpoints[rank], self.rank_of[rank], i) for i, rank in enumerate(running)
        ]
        self.member_at = {member.rank: member for member in self.members}
        self.rounds: dict[int, Round] = {}
        """By sequence number, those that some member has yet to reach."""
        self.agreed: collections.deque[Agreement] = collections.deque(maxlen=_MOST_AGREEMENTS)
        """A training step repeats a few kinds of round, and each need be checked only once."""
        self.communicator: Communicator | StandIn | None = None

    def member(self, global_rank: int) -> Member:
        return self.member_at[self.rank_of[global_rank]]

    def open_rounds(self) -> list[Round]:
        return [self.rounds[number] for number in sorted(self.rounds)]

    def disconnect(self) -> None:
        communicator, self.communicator = self.communicator, None
        if communicator is not None:
            with holding_turn():  # Threads that a backend closes with are nobody's.
                communicator.close()


def awaited_ranks(call: Call) -> tuple[int, ...]:
    """The global ranks that keep `call` from completing."""
    group = call.member.group
    if call.point_to_point:
        return tuple(set(group.ranks) - {call.rank}) if call.peer is None else (group.ranks[call.peer],)
    calls = call.round.calls if call.round else ()
    return tuple(member.endpoint.rank for member, other in zip(group.members, calls) if other is None)


members: dict[Any, Member | None] = {}
"""By `ProcessGroup`, for all open worlds. None once the group is destroyed."""
