"""Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pgworld.trace.replay import replay

if TYPE_CHECKING:
    from pgworld.trace.trace import Trace

_CLOCK = "replayed from each rank's working time, as if ranks ran at once and messages took no time"


def to_chrome(trace: "Trace") -> dict[str, Any]:
    about = {"world_size": trace.world_size, "dropped_records": trace.dropped, "clock": _CLOCK}
    return {"traceEvents": list(_events(trace)), "displayTimeUnit": "ms", "otherData": about}


def _event(phase: str, name: str, rank: int, start: float, **more: Any) -> dict[str, Any]:
    return {"ph": phase, "name": name, "pid": rank, "tid": rank, "ts": round(start * 1e6, 3), **more}


def _slice(name: str, category: str, rank: int, start: float, end: float, **more: Any) -> dict[str, Any]:
    length = round(round(end * 1e6, 3) - round(start * 1e6, 3), 3)
    return _event("X", name, rank, start, cat=category, dur=length, **more)


def _events(trace: "Trace") -> Iterator[dict[str, Any]]:
    played = replay(trace, trim=False)
    for rank in trace.ranks:
        yield _event("M", "process_name", rank, 0, args={"name": f"rank {rank}"})
        yield _event("M", "process_sort_index", rank, 0, args={"sort_index": rank})
        yield from (_slice("work", "work", rank, start, end) for start, end in played.work[rank])
    for index, (record, row) in enumerate(zip(trace, trace.rows())):
        start = end = played.issued[index]
        waited_from = played.waited_from.get(index)
        if waited_from == start:
            end = played.taken[index]
        elif waited_from is not None:
            yield _slice(f"wait for {record.op}", "wait", record.rank, waited_from, played.taken[index])
        details = {name: value for name, value in row.items() if value is not None}
        yield _slice(record.op, "call", record.rank, start, end, args=details)
    for number, parts in enumerate(played.matched):
        if len(parts) == 2 and trace[parts[0]].op == "send":
            for phase, index, when in zip("sf", parts, (played.issued, played.completed)):
                yield _event(
                    phase, "message", trace[index].rank, when[index], cat="message", id=number, bp="e"
                )
