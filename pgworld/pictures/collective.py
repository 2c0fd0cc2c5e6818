"""One collective: each rank's data before and after, coloured by where it came from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pgworld.errors import UsageError
from pgworld.pictures import reading
from pgworld.pictures.blocks import Grid, Tile
from pgworld.pictures.calls import operation_text
from pgworld.pictures.palette import COLOURS, colour_of
from pgworld.pictures.picture import Page
from pgworld.pictures.words import GAP, NOT_REAL, clipped, counted, elided, shape_text, size_text, value_lines
from pgworld.rank_sets import format_ranks
from pgworld.trace import Record, Trace, wire
from pgworld.trace.matching import match

_MOST_RANKS, _MOST_VALUES = 8, 32
_Piece = tuple[float, Any]
"""Its bytes, and its values if they were kept."""


def collective(trace: Trace, which: int | str = -1) -> Page:
    records = sorted(_choose(trace, which), key=lambda record: (record.op == "recv", record.rank))
    first = records[0]
    rows: list[Any] = []
    for record in elided(records, _MOST_RANKS):
        if record is None:
            rows.append((GAP, [[], [], []]))
        else:
            before, after = _tiles(record)
            rows.append((f"rank {record.rank}", [before, [Tile("→", style="gap")], after]))
    for column in (0, 2):
        tiles = [tile for _, cells in rows for tile in cells[column] if tile.style != "gap"]
        _line_up(tiles)
        _tell_apart(tiles, [r.rank for r in records] if first.kind == "send" else first.members)
    facts = [f"group {clipped(first.group)} ({format_ranks(first.members)})"]
    facts += [f"collective {first.sequence_number}"] * (first.kind not in ("send", "recv"))
    facts += [text for text in (shape_text(first.shape, first.dtype), clipped(first.source)) if text]
    notes = ["Colours show which rank the data came from; stripes are a reduction over several."]
    if not first.reduce_op:
        notes = ["Colours show which rank the data came from."]
    if not first.dtype:
        notes = ["A barrier moves no data."]
    elif all(record.before is None and record.after is None for record in records):
        notes.append("Values are kept for small tensors in a world with trace_data=True.")
    elif not trace.real:
        notes.append(NOT_REAL)
    if first.kind not in ("send", "recv") and (absent := set(first.members) - {r.rank for r in records}):
        notes.append(f"The trace has no record of this call from {format_ranks(absent)}.")
    blocks = [Grid(["before", "", "after"], rows)]
    return Page(operation_text(first), ", ".join(facts), blocks, notes, {"records": records})


def _line_up(tiles: list[Tile]) -> None:
    widths = [0.62 * len(line) for tile in tiles for line in tile.values]
    widths += [0.45 * len(line) for tile in tiles for line in (tile.label, *tile.details)]
    for tile in tiles:
        tile.width = max(widths) * (tile.style != "summed")


def _tell_apart(tiles: list[Tile], members: Sequence[int]) -> None:
    """Ranks 0, 8 and 16 have one colour, so a group of those is coloured by its own order."""
    if len(set(map(colour_of, members))) < min(len(members), len(COLOURS)):
        places = {rank: place for place, rank in enumerate(members)}
        for tile in tiles:
            tile.ranks = [places.get(rank, rank) for rank in tile.ranks]


def _choose(trace: Trace, which: int | str) -> list[Record]:
    matched = match(trace.records, bool(trace.dropped))
    if not matched:
        raise UsageError("this trace has no calls, so there is no collective to show")
    if isinstance(which, str):
        ops = {record.op for record in trace.where(op=which)}
        matched = [parts for parts in matched if any(trace[index].op in ops for index in parts)]
        if not matched:
            raise UsageError(f"this trace has no {which}; it has {', '.join(sorted({r.op for r in trace}))}")
        which = -1
    if not isinstance(which, int) or not -len(matched) <= which < len(matched):
        raise UsageError(f"there is no collective {which!r}: the trace has {len(matched):,}, counted from 0")
    return [trace[index] for index in matched[which]]


def _tiles(record: Record) -> tuple[list[Tile], list[Tile]]:
    kind, members, own = record.kind, record.members, [record.rank]
    count, is_root = len(members), record.rank == record.root
    root = [record.root or 0]
    inputs, outputs = (record.input_bytes, record.before), (record.output_bytes, record.after)
    mine = [_tile(_whole(*inputs), "", own)] if record.input_bytes else []

    def shared_out(word: str) -> list[Tile]:
        pieces = _pieces(*inputs, count, listed=kind == record.op or kind == "all_to_all")
        return _line([(piece, f"{word} {rank}", own) for piece, rank in zip(pieces, members)])

    def collected() -> list[Tile]:
        pieces = _pieces(*outputs, count, listed=kind == record.op or kind == "all_to_all")
        return _line([(piece, f"from {rank}", [rank]) for piece, rank in zip(pieces, members)])

    def came_from(ranks: Sequence[int]) -> list[Tile]:
        return [_tile(_whole(*outputs), f"from {ranks[0]}", ranks)]

    def reduced() -> list[Tile]:
        tile = _tile(_whole(*outputs), f"{record.reduce_op} of {format_ranks(members)}", members)
        tile.style = "summed"
        return [tile]

    match kind:
        case "all_reduce":
            return mine, reduced()
        case "reduce":
            return mine, reduced() if is_root else []
        case "reduce_scatter":
            return shared_out("for"), reduced()
        case "all_gather":
            return mine, collected()
        case "gather":
            return mine, collected() if is_root else []
        case "broadcast":
            return mine if is_root else [_overwritten(_whole(*inputs))], came_from(root)
        case "scatter":
            return shared_out("for") if is_root else [], came_from(root)
        case "all_to_all":
            return shared_out("for"), collected()
        case "send":
            return [_tile(_whole(*inputs), f"for {record.peer}", own)], []
        case "recv" if record.peer is not None:
            return [], came_from([record.peer])
    return [], []


def _arrays(tensors: Sequence[Any] | None) -> list[Any] | None:
    arrays = [reading.values_of(tensor) for tensor in tensors or ()]
    return arrays if arrays and all(array is not None for array in arrays) else None


def _joined(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else np.concatenate([array.ravel() for array in arrays])


def _whole(sizes: Sequence[int], tensors: Any) -> _Piece:
    arrays = _arrays(tensors)
    return sum(sizes), None if arrays is None else _joined(arrays)


def _pieces(sizes: Sequence[int], tensors: Any, count: int, listed: bool) -> list[_Piece]:
    """One for each member: from a list with a tensor for each, or else by cutting each tensor evenly."""
    arrays = _arrays(tensors)
    each = wire.blocks(sizes, count) if listed else [sum(sizes) / count] * count
    if arrays is None:
        return [(size, None) for size in each]
    if not listed or len(arrays) < count:
        shapes = (
            (count, -1, *array.shape[1:]) if len(array) % count == 0 else (count, -1) for array in arrays
        )
        arrays = [part for array, shape in zip(arrays, shapes) if array.size for part in array.reshape(shape)]
    return [(size, _joined(arrays[member::count]) if size else None) for member, size in enumerate(each)]


def _tile(piece: _Piece, label: str, ranks: Sequence[int]) -> Tile:
    size, array = piece
    if not size:
        return Tile(label, ranks, details=["empty"], style="hollow")
    if array is None:
        return Tile(label, ranks, details=[size_text(size)])
    if array.size > _MOST_VALUES:
        first = value_lines(array.ravel()[:3].tolist())[0]
        return Tile(label, ranks, [f"{first} {GAP}"], [counted(array.size, "value")])
    return Tile(label, ranks, value_lines(array.tolist()))


def _overwritten(piece: _Piece) -> Tile:
    tile = _tile(piece, "", ())
    tile.style = "hollow"
    return tile


def _line(pieces: list[tuple[_Piece, str, list[int]]]) -> list[Tile]:
    return [
        Tile(GAP, style="gap") if item is None else _tile(*item)
        for item in elided(pieces, _MOST_RANKS if len(pieces) <= _MOST_RANKS else 5)
    ]
