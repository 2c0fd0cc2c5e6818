"""A trace as a table."""

import collections
from typing import Any

from pgworld.pictures.blocks import Table
from pgworld.pictures.picture import Page
from pgworld.pictures.words import clipped, counted, dropped_notes, shape_text, size_text
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.trace import Record, Trace
from pgworld.trace.matching import match

_MOST_ROWS, _MOST_LISTED = 50, 20_000


def operation_text(record: Record) -> str:
    if record.op in ("send", "recv"):
        peer = "any rank" if record.peer is None else f"rank {record.peer}"
        return f"{record.op} {'to' if record.op == 'send' else 'from'} {peer}"
    root = None if record.root is None else f"root {record.root}"
    details = ", ".join(filter(None, (record.reduce_op, root)))
    return f"{record.op}({details})" if details else record.op


def summary(trace: Trace) -> str:
    return f"{counted(len(trace), 'call')} by {format_ranks(trace.ranks)}" if trace.records else "no calls"


def table(trace: Trace) -> Page:
    notes = dropped_notes(trace.dropped)
    if not trace.records:
        return Page("Trace: no calls", notes=notes)
    rows = _each_call(trace) if len(trace) <= _MOST_LISTED else None
    if rows is not None:
        header = ["ranks", "operation", "group", "seq", "shape", "bytes", "source"]
        return Page(f"Trace: {summary(trace)}", "", [Table(header, rows, (3, 5))], notes)
    rows = _each_line(trace)
    notes.append("Calls are added up by source line, largest first. trace.to_dataframe() has every record.")
    notes += [f"{counted(len(rows) - _MOST_ROWS, 'smaller row')} not shown."] * (len(rows) > _MOST_ROWS)
    header = ["ranks", "operation", "group", "calls", "bytes", "source"]
    return Page(f"Trace: {summary(trace)}", "", [Table(header, rows[:_MOST_ROWS], (3, 4))], notes)


def _each_call(trace: Trace) -> list[list[str]] | None:
    """Ranks whose parts in a collective look the same share a row. None if there are too many rows."""
    rows = []
    for parts in match(trace.records, bool(trace.dropped)):
        for ranks, cells in group_ranks((trace[index].rank, _cells(trace[index])) for index in parts):
            rows.append([format_ranks(ranks), *cells])
        if len(rows) > _MOST_ROWS:
            return None
    return rows


def _cells(record: Record) -> tuple[str, ...]:
    return (
        *(operation_text(record), clipped(record.group), str(record.sequence_number)),
        *(shape_text(record.shape, record.dtype), size_text(record.bytes), clipped(record.source)),
    )


def _each_line(trace: Trace) -> list[list[str]]:
    alike: dict[Any, list[Record]] = collections.defaultdict(list)
    for record in trace:
        alike[record.op, record.group, record.file, record.line].append(record)
    sized = sorted(((sum(r.bytes for r in same), same) for same in alike.values()), key=lambda row: -row[0])
    return [
        [
            *(format_ranks({record.rank for record in same}), same[0].op, clipped(same[0].group)),
            *(f"{len(same):,}", size_text(size), clipped(same[0].source)),
        ]
        for size, same in sized
    ]
