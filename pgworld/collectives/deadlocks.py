"""Explains a world in which no rank can run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pgworld.collectives import checks, reports
from pgworld.collectives.call import Call
from pgworld.collectives.groups import awaited_ranks
from pgworld.errors import CollectiveError, DeadlockError, MismatchError
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.scheduler import Strand, stalls
from pgworld.source import find_site

if TYPE_CHECKING:
    from pgworld.collectives.exchange import Exchange

_MOST_IN_CYCLE = 8


def pending_mismatch(exchange: "Exchange") -> MismatchError | None:
    """A disagreement among the ranks that have arrived explains more than the absence of the rest."""
    if exchange.disputes:
        return reports.mismatch(sorted(exchange.disputes, key=lambda call: call.rank), "members")
    rounds = (round for group in exchange.groups.values() for round in group.open_rounds())
    waiting = ([call for call in round.arrived() if not call.done] for round in rounds)
    return next(filter(None, (checks.disagreement(calls) for calls in waiting if calls)), None)


def _waiting_in(call: Call) -> str:
    awaited = format_ranks(awaited_ranks(call))
    where = (
        "" if call.point_to_point and call.member.group.name == "default" else f", {reports.position(call)}"
    )
    return f"{reports.describe(call)}{where}, waiting for {awaited}"


def _subject(strand: Strand) -> object:
    return strand.polled if stalls.polls_in_vain(strand) else strand.subject


def _blocked_calls(exchange: "Exchange") -> list[Call]:
    subjects = (_subject(strand) for strand in exchange.scheduler.strands)
    calls = {subject: None for subject in subjects if isinstance(subject, Call) and not subject.done}
    return sorted(calls, key=lambda call: call.rank)


def activity(exchange: "Exchange") -> list[reports.Row]:
    """A row for each set of ranks that are doing the same."""
    # Ranks in one round wait for the same ranks, so word each round once.
    wordings: dict[object, str] = {}

    def wording(call: Call) -> str:
        key = (id(call.round or call), reports.describe(call))
        return wordings.get(key) or wordings.setdefault(key, _waiting_in(call))

    others: list[Strand] = [s for s in exchange.scheduler.busy if not isinstance(_subject(s), Call)]
    doing = [
        (s.owner.rank, (str(_subject(s) or "waits for a lock, queue, file or process"), find_site(s.frame())))
        for s in others
    ]
    merged = group_ranks(sorted(doing, key=lambda pair: pair[0]), lambda item: (item[0], item[1][:2]))
    return reports.call_rows(_blocked_calls(exchange), wording) + [
        reports.row(ranks, *item) for ranks, item in merged
    ]


def _find_cycle(waiting: dict[int, tuple[int, ...]]) -> tuple[int, ...]:
    finished: set[int] = set()
    for start in waiting:
        path, choices = {start: None}, [iter(waiting[start])]
        while choices and start not in finished:
            rank = next(choices[-1], None)
            if rank is None:
                finished.add(path.popitem()[0])
                choices.pop()
            elif rank in path:
                return tuple(path)[list(path).index(rank) :]
            elif rank in waiting and rank not in finished:
                path[rank] = None
                choices.append(iter(waiting[rank]))
    return ()


def _advice(calls: Sequence[Call], cycle: tuple[int, ...]) -> list[str]:
    if cycle:
        shown = [*cycle[: _MOST_IN_CYCLE - 2], "...", cycle[-1]] if len(cycle) > _MOST_IN_CYCLE else cycle
        ring = f"They wait in a cycle: {' -> '.join(map(str, [*shown, cycle[0]]))}."
        involved = [call for call in calls if call.rank in set(cycle)]
        ops = {call.op for call in involved}
        if ops == {"send"}:
            return [
                ring,
                "A send waits for its receiver. Use isend or batch_isend_irecv, or let half receive first.",
            ]
        if ops <= {"send", "recv"}:
            return [
                ring,
                "Every receive needs a send with the same tag and group, made before the sender blocks.",
            ]
        return [
            ring,
            "Ranks must use the groups that they share in the same order.",
            *reports.remedies(involved),
        ]
    if calls and all(call.point_to_point for call in calls):
        return ["Every send needs a receive with the same tag and group, and every receive a send."]
    if any(call.members is not None for call in calls):
        return ["Every rank must call new_group, even for a group that it is not in."]
    return [reports.SAME_ORDER, *(reports.remedies(calls) or [reports.BRANCH])] if calls else []


def explain(exchange: "Exchange", taking_part: Sequence[int]) -> CollectiveError:
    if error := pending_mismatch(exchange):
        return error
    calls = _blocked_calls(exchange)
    by_round: dict[int, tuple[int, ...]] = {}
    waiting: dict[int, tuple[int, ...]] = dict.fromkeys(
        sorted(s.owner.rank for s in exchange.scheduler.busy), ()
    )
    for call in calls:
        key = id(call.round or call)
        waiting[call.rank] = by_round.get(key) or by_round.setdefault(key, awaited_ranks(call))
    finished = tuple(rank for rank in taking_part if rank not in waiting)
    absent = sorted(exchange.endpoints.keys() - set(taking_part))
    cycle = _find_cycle(waiting)
    notes = [f"{format_ranks(finished).capitalize()} had already finished."] if finished else []
    if absent:
        notes.append(
            f"This was not run on {format_ranks(absent)}. A collective needs all of its group's ranks."
        )
    advice = notes if absent and not cycle else notes + _advice(calls, cycle)
    facts = {"waiting": dict(sorted(waiting.items())), "finished": finished, "cycle": cycle}
    return reports.build(DeadlockError, "no rank can run", activity(exchange), advice, **facts)


def timed_out(call: Call, seconds: float) -> DeadlockError:
    """A wait with a timeout of the program's own raises in its rank, where the program can catch it."""
    awaited = awaited_ranks(call)
    headline = f"timed out: {format_ranks(awaited)} did not reach {reports.position(call)} in {seconds:g} s"
    facts = {"waiting": {call.rank: awaited}, "finished": (), "cycle": ()}
    return reports.build(DeadlockError, headline, reports.call_rows([call]), [], **facts)
