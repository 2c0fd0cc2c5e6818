"""Ranks' DebugMode logs: the redistributions that DTensor hid, and the first place where ranks differ."""

import itertools
import re
from typing import Any

from pgworld.pictures.blocks import Block, Log, Table
from pgworld.pictures.picture import Page
from pgworld.pictures.words import GAP, clipped, counted
from pgworld.rank_sets import format_ranks, group_ranks

_MOST_LOGS, _MOST_LINES, _MOST_CHARACTERS = 4, 120, 240
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# Ranks that do the same thing in different groups of a mesh name different groups.
_GROUP_NAME = re.compile(r"(c10d_functional\w*::(?!wait_tensor|_wrap)\w+\(.*), \w+\)")
_COMMUNICATES = re.compile(r"redistribute_input|c10d\w*::(?!wait_tensor|_wrap)|_dtensor::shard_dim_alltoall")


def operators(by_rank: dict[int, Any]) -> Page:
    """Takes each rank's DebugMode, or its `debug_string()`, which can leave a process."""
    texts = (
        (rank, _ADDRESS.sub("", log if isinstance(log, str) else log.debug_string()))
        for rank, log in by_rank.items()
    )
    logs = group_ranks(texts, key=_comparable)
    lines = [text.splitlines() for _, text in logs]
    columns = itertools.zip_longest(*(_comparable(text).splitlines() for _, text in logs))
    differs = next((at for at, column in enumerate(columns) if len(set(column)) > 1), None)
    blocks: list[Block] = []
    if differs is None:
        subtitle = f"The log is the same on {format_ranks(by_rank)}." * (len(by_rank) > 1)
    else:
        subtitle = f"The logs first differ at line {differs + 1}."
        there = group_ranks(
            (
                (rank, own[differs].strip() if differs < len(own) else "(the log has ended)")
                for (ranks, _), own in zip(logs, lines)
                for rank in ranks
            ),
            key=_comparable,
        )
        rows = [[format_ranks(ranks), clipped(line, _MOST_CHARACTERS)] for ranks, line in there[:8]]
        blocks.append(Table(["", f"line {differs + 1}"], rows + [[GAP]] * (len(there) > 8)))
    blocks += [_log(ranks, own, differs) for (ranks, _), own in zip(logs[:_MOST_LOGS], lines)]
    notes = ["* marks redistributions and collectives; those indented under an operator are DTensor's doing."]
    if rest := [rank for ranks, _ in logs[_MOST_LOGS:] for rank in ranks]:
        notes.append(f"Not shown: the logs of {format_ranks(rest)}.")
    data = {
        "first_difference": None if differs is None else differs + 1,
        "logs": {rank: own for (ranks, _), own in zip(logs, lines) for rank in ranks},
    }
    return Page("Operators", subtitle, blocks, notes, data)


def _comparable(text: str) -> str:
    return _GROUP_NAME.sub(r"\1)", text)


def _log(ranks: list[int], lines: list[str], differs: int | None) -> Log:
    start = 0 if differs is None or differs < _MOST_LINES else differs - _MOST_LINES // 2
    window = lines[start : start + _MOST_LINES]
    entries: list[Any] = [("", f"{GAP} {counted(start, 'line')} before")] * bool(start)
    for at, line in enumerate(window, start):
        mark = "differs" if at == differs else "hidden" if _COMMUNICATES.search(line) else ""
        entries.append((mark, f"{at + 1:>4}{clipped(line, _MOST_CHARACTERS)}"))
    if after := len(lines) - start - len(window):
        entries.append(("", f"{GAP} {counted(after, 'more line')}"))
    return Log(entries, f"{format_ranks(ranks)}: {counted(len(lines), 'line')}")
