"""Which calls belong together: a group's collectives by their number, and messages by peer and tag."""

import random
from collections.abc import Collection, Iterable

from pgworld.collectives.call import Call
from pgworld.collectives.groups import FORMING, Endpoint, Group, Round


def join_round(call: Call) -> Round:
    """Enter a collective in its round. The group holds a round until its last member is there."""
    member = call.member
    group = member.group
    if call.op == "new_group":
        number = FORMING
    else:
        member.collectives = number = member.collectives + 1
        call.sequence_number = number - member.counted_from
    round = group.rounds.get(number)
    if round is None:
        round = group.rounds[number] = Round([None] * len(group.members), len(group.members))
    call.round = round
    round.calls[member.index] = call
    round.missing -= 1
    if not round.missing:
        del group.rounds[number]
    return round


def pair_message(call: Call, any_tag: bool, chance: random.Random | None) -> Round | None:
    """Find the other end of a send or receive, or else queue it. `chance` picks among several senders."""
    member = call.member
    if call.peer is None and len(member.group.members) == 1 < len(member.group.ranks):
        call.peer = int(member.rank == 0)  # Only ranks that do not really run could send.
    other = member if call.peer is None else member.group.member_at.get(call.peer)
    if other is None:  # The peer is one of the ranks that do not really run.
        call.round = Round([call], 0)
        return call.round
    sending = call.op == "send"
    own_queue, their_queue = (other.sends, other.receives) if sending else (member.receives, member.sends)
    partner = _partner(call, their_queue, any_tag, chance) if their_queue else None
    if partner is None:
        own_queue.append(call)
        return None
    their_queue.remove(partner)
    send, receive = (call, partner) if sending else (partner, call)
    receive.peer = send.member.rank
    call.round = partner.round = Round([send, receive], 0)
    return call.round


def _partner(call: Call, queue: list[Call], any_tag: bool, chance: random.Random | None) -> Call | None:
    oldest: dict[int, Call] = {}
    for other in queue:
        send, receive = (call, other) if call.op == "send" else (other, call)
        if (
            not other.done
            and receive.peer in (None, send.member.rank)
            and (any_tag or send.tag == receive.tag)
        ):
            if call.peer is not None or chance is None:
                return other
            oldest.setdefault(other.member.rank, other)
    return chance.choice(list(oldest.values())) if chance and oldest else None


def unmatched(groups: Iterable[Group]) -> list[Call]:
    calls = []
    for group in groups:
        calls += [call for round in group.open_rounds() for call in round.arrived()]
        calls += [call for member in group.members for call in (*member.sends, *member.receives)]
    return calls


def start_afresh(groups: Iterable[Group], endpoints: Collection[Endpoint]) -> None:
    """Forget what is unmatched, and make the ranks agree on every count again."""
    for group in groups:
        group.rounds.clear()
        issued = max((member.collectives for member in group.members), default=0)
        for member in group.members:
            member.collectives, member.coalescing = issued, None
            member.sends.clear()
            member.receives.clear()
    made: dict[object, int] = {}
    for endpoint in endpoints:
        made |= {key: count for key, count in endpoint.groups_made.items() if count > made.get(key, 0)}
    for endpoint in endpoints:
        endpoint.groups_made = made.copy()
