"""Chooses the picture for a thing."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pgworld.errors import UsageError
from pgworld.per_rank import PerRank
from pgworld.pictures import calls, collective, memory, meshes, models, operators, planning, shards
from pgworld.pictures.blocks import Cards, Tile
from pgworld.pictures.picture import Page, Picture
from pgworld.pictures.reading import is_a, own_rank
from pgworld.pictures.timeline import timeline
from pgworld.pictures.traffic import traffic
from pgworld.pictures.words import GAP, NOT_REAL, clipped, elided
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.reprs import safe_repr
from pgworld.trace import Record, Trace
from pgworld.trace.estimate import Estimate
from pgworld.trace.matching import match
from pgworld.trace.memory import Memory

Views = dict[str, Callable[..., Picture]]
"""The first is the default."""
_TENSOR = "torch:Tensor"
_CAN_SHOW = (
    "a DTensor, tensor, model, state dict, mesh, trace, estimate, Memory, MemTracker or DebugMode, "
    "a PerRank, or a dict of traces or memories to compare"
)


def draw(thing: Any, view: str | None = None, *, title: str | None = None, **options: Any) -> Picture:
    """The picture that `show` would display."""
    subject, views = _views_of(thing)
    name = next(iter(views)) if view is None else str(view).strip().lower()
    if name not in views:
        raise UsageError(f"there is no view {view!r} of this; its views are {', '.join(views)}")
    known = ["title", *list(inspect.signature(views[name]).parameters)[1:]]
    if unknown := [option for option in options if option not in known]:
        raise UsageError(f"the {name} view has no option {unknown[0]!r}; its options are {', '.join(known)}")
    picture = views[name](subject, **options)
    if title is not None:
        picture.title = clipped(str(title))
    if isinstance(thing, PerRank) and not thing.real and name in ("shards", "values"):
        picture.notes = [*picture.notes, NOT_REAL]
    return picture


def _views_of(thing: Any) -> tuple[Any, Views]:
    if isinstance(thing, Picture):
        return thing, {"picture": _again}
    if isinstance(thing, Estimate):
        return thing, {"estimate": planning.plan}
    if is_a(thing, "pgworld.world:World"):
        thing = thing.trace
    if (trace := _trace(thing)) is not None:
        return trace, _trace_views(trace)
    if isinstance(thing, Mapping) and thing and not _is_state_dict(thing):
        return _comparison({clipped(str(name), 40): item for name, item in thing.items()})
    if memories := _memories(thing):
        return {"": memories}, memory.VIEWS
    by_rank = _by_rank(thing)
    for fits, views in _BY_RANK:
        if by_rank and all(map(fits, by_rank.values())):
            return by_rank, views
    if isinstance(thing, PerRank) and by_rank and all(isinstance(item, str) for item in by_rank.values()):
        return thing, {"values": _values, "operators": lambda _: operators.operators(by_rank)}
    if isinstance(thing, PerRank):
        return thing, {"values": _values}
    raise UsageError(f"cannot show {type(thing).__name__}; show takes {_CAN_SHOW}")


def _again(picture: Picture) -> Picture:
    return copy.copy(picture)  # A new title must not change the caller's picture.


def _by_rank(thing: Any) -> dict[int, Any]:
    """Ranks that have nothing to show, such as those outside a mesh or a pipeline's stage, are left out."""
    if not isinstance(thing, list | tuple):
        return {own_rank(thing): thing}
    ranks = (
        thing.ranks if isinstance(thing, PerRank) and len(thing.ranks) == len(thing) else range(len(thing))
    )
    return {rank: item for rank, item in zip(ranks, thing) if item is not None}


def _trace(thing: Any) -> Trace | None:
    if isinstance(thing, Trace):
        return thing
    items = list(thing) if isinstance(thing, list | tuple) else [thing]
    items = [item for item in items if item is not None]
    if items and all(isinstance(item, Trace) for item in items):
        return Trace.merge(items)
    if items and all(isinstance(item, Record) for item in items):
        groups = {id(record.members): record.members for record in items}.values()
        return Trace(items, max(map(max, groups)) + 1)
    return None


def _trace_views(trace: Trace) -> Views:
    views: Views = {
        "timeline": lambda trace, trim=True, smooth=False: timeline({"": trace}, trim, smooth),
        "table": calls.table,
        "traffic": traffic,
        "collective": collective.collective,
        "estimate": planning.plan_trace,
    }
    one_call = 0 < len(trace) <= trace.world_size and len(match(trace.records)) == 1
    return {"collective": views["collective"], **views} if one_call else views


def _memories(thing: Any) -> list[Memory]:
    found = []
    for rank, item in _by_rank(thing).items():
        if is_a(item, "torch.distributed._tools.mem_tracker:MemTracker"):
            item = Memory.of_tracker(item, rank)
        if not isinstance(item, Memory):
            return []
        found.append(item)
    return found


def _comparison(things: dict[str, Any]) -> tuple[Any, Views]:
    if all(memories := [_memories(item) for item in things.values()]):
        return dict(zip(things, memories)), memory.VIEWS
    if None not in (traces := [_trace(item) for item in things.values()]):
        return dict(zip(things, traces)), {"timeline": timeline}
    raise UsageError("a dict to show must hold only traces, only memories, or a model's tensors")


def _is_state_dict(thing: Any) -> bool:
    return isinstance(thing, Mapping) and any(is_a(item, _TENSOR) for item in thing.values())


def _values(values: PerRank[Any]) -> Page:
    tiles = [
        Tile(GAP, style="gap")
        if row is None
        else Tile(format_ranks(row[0]), row[0], [clipped(line) for line in row[1].splitlines()[:40]])
        for row in elided(group_ranks(zip(values.ranks, map(safe_repr, values))), 16)
    ]
    return Page("Each rank's value", blocks=[Cards(tiles)])


_BY_RANK: list[tuple[Callable[[Any], bool], Views]] = [
    (lambda item: is_a(item, shards.DTENSOR), {"shards": shards.dtensor}),
    (lambda item: is_a(item, _TENSOR), {"values": shards.plain}),
    (lambda item: is_a(item, "torch.nn:Module") or _is_state_dict(item), {"model": models.model}),
    (lambda item: is_a(item, "torch.distributed.device_mesh:DeviceMesh"), {"mesh": meshes.mesh}),
    (lambda item: is_a(item, "torch.utils._debug_mode:DebugMode"), {"operators": operators.operators}),
]
