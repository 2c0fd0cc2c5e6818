"""Where each rank stands, and whether that means that none can go on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from pgworld.collectives.call import Call
from pgworld.collectives.groups import Round
from pgworld.hosts.worker import notices
from pgworld.hosts.worker.ledger import Entry, channel_of
from pgworld.rank_sets import format_ranks
from pgworld.source import Site


@dataclass
class Standing:
    run: int = 0
    finished: bool = True
    turns: dict[str, int] = field(default_factory=dict)
    waits: list[list[Entry]] = field(default_factory=list)
    """For each thread that waits for a call, the calls that it may be."""
    can_go_on: bool = False
    """Some thread is not waiting for a call."""
    site: Site | None = None
    """Where the rank is, if it has not communicated for a while."""


Standings = Mapping[int, Standing]


@dataclass
class Verdict:
    """Why a run is to stop: "failure", "interrupt", "timeout", "mismatch" or "deadlock"."""

    kind: str
    evidence: Any = None


def absent(entry: Entry, standings: Standings) -> list[int]:
    """The ranks that have yet to make their part of this call."""
    notice = notices.read(entry.line)
    ranks = notice.members or notice.label.ranks
    if notice.op == "recv" and notice.peer is None:
        own = standings[notice.rank].turns
        for place, rank in enumerate(ranks):
            channel = channel_of(notice.label, place, ranks.index(notice.rank), notice.tag)
            if standings[rank].turns.get(channel, 0) > own.get(channel, 0):
                return []
        return [rank for rank in ranks if rank != notice.rank]
    if notice.peer is not None:
        ranks = [ranks[notice.peer]]
    return [rank for rank in ranks if standings[rank].turns.get(entry.channel, 0) < entry.turn]


def stuck_in(standing: Standing, standings: Standings) -> list[Entry | None]:
    """For each thread that waits, its first call that lacks a partner."""
    return [next((entry for entry in wait if absent(entry, standings)), None) for wait in standing.waits]


def is_deadlock(standings: Standings) -> bool:
    busy = [standing for standing in standings.values() if not standing.finished]
    return bool(busy) and all(
        standing.waits and not standing.can_go_on and all(stuck_in(standing, standings)) for standing in busy
    )


def as_exchange(standings: Standings) -> Any:
    """The ranks as `collectives.deadlocks` looks at them, so that its reports read the same on every host."""
    strands: list[Any] = []
    rounds: dict[Any, Round] = {}
    scheduler = SimpleNamespace(strands=strands, busy=strands, progress=0)
    never_polled = {"scheduler": scheduler, "last_poll": (None, 0.0, None)}
    for rank, standing in standings.items():
        stuck = [] if standing.finished else list(filter(None, stuck_in(standing, standings)))
        subjects: Sequence[Any] = [_waiting_call(entry, standings, rounds) for entry in stuck]
        owner, frame = SimpleNamespace(rank=rank), partial(_frame_at, standing.site)
        otherwise = (
            "waits for its data to arrive" if standing.waits and not standing.can_go_on else "is running"
        )
        for subject in subjects or ([] if standing.finished else [otherwise]):
            strands.append(SimpleNamespace(owner=owner, subject=subject, frame=frame, **never_polled))
    return SimpleNamespace(disputes=[], groups={}, endpoints=standings, scheduler=scheduler)


def _frame_at(site: Site | None) -> Any:
    return site and site.code and SimpleNamespace(f_code=site.code, f_lineno=site.line, f_back=None)


def _waiting_call(entry: Entry, standings: Standings, rounds: dict[Any, Round]) -> Call:
    notice = notices.read(entry.line)
    call = notice.call(entry.sequence_number)
    if notice.members is not None:
        title = f"a group ({format_ranks(notice.members)})"
        call.member = notices.group_of(notices.Label("", "new", title, notice.members)).member(notice.rank)
    if not call.point_to_point:
        missing = set(absent(entry, standings))
        calls = [None if rank in missing else call for rank in call.member.group.ranks]
        call.round = rounds.setdefault((entry.channel, entry.turn), Round(calls, len(missing)))
    return call
