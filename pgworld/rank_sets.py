"""Sets of ranks as people write and read them."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from pgworld.errors import UsageError

T = TypeVar("T")
Ranks = Iterable[int] | int | str
_MOST_SPANS = 8


def format_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, `ranks 0-2,5`, or `ranks 0,2,...,254` for a long, evenly spaced set."""
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    spans = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(spans) <= _MOST_SPANS:
        return f"ranks {','.join(spans)}" if spans else "no ranks"
    if len({after - before for before, after in itertools.pairwise(ordered)}) == 1:
        return f"ranks {spans[0]},{spans[1]},...,{spans[-1]}"
    return f"ranks {','.join(spans[:4])},...,{spans[-1]} ({len(ordered)} in all)"


def group_ranks(
    items: Iterable[tuple[int, T]], key: Callable[[T], Hashable] = lambda item: item
) -> list[tuple[list[int], T]]:
    """Merge `(rank, item)` pairs whose items have the same key, keeping the first item of each."""
    groups: dict[Hashable, tuple[list[int], T]] = {}
    for rank, item in items:
        groups.setdefault(key(item), ([], item))[0].append(rank)
    return list(groups.values())


def read_ranks(ranks: Ranks, size: int) -> list[int]:
    """One rank, several, or text that names them, as the ranks in order without repeats."""
    if isinstance(ranks, str):
        return _parse_ranks(ranks, size)
    return _check_ranks(ranks if isinstance(ranks, Iterable) else [ranks], size)


def _parse_ranks(text: str, size: int) -> list[int]:
    """Read `1`, `0,2`, `0 2`, `[0, 1]`, `0-2`, `-1`, `::2` or `all` as ranks of a world of `size`."""
    tidy = re.sub(r"\s*:\s*", ":", re.sub(r"(?<=\d)\s*(?:-\s+|\.\.\s*|\u2013\s*)(?=\d)", "-", text))
    ranks: list[int] = []
    for word in re.split(r"[\s,]+", tidy.strip().strip("[](){}'\"").strip(", ").lower()):
        if word in ("all", "*"):
            ranks += range(size)
        elif re.fullmatch(r"(-?\d+)?:(-?\d+)?(:(-?[1-9]\d*)?)?", word):
            ranks += range(size)[slice(*(int(bound) if bound else None for bound in word.split(":")))]
        elif span := re.fullmatch(r"(\d+)-(\d+)", word):
            ends = _check_ranks(map(int, span.groups()), size)
            ranks += range(ends[0], ends[-1] + 1)
        elif re.fullmatch(r"-?\d+", word):
            ranks.append(int(word) + size if -size <= int(word) < 0 else int(word))
        else:
            raise UsageError(f"cannot read {text!r} as ranks; write them as 1, 0,2, [0,1], 0-2 or 0:4:2")
    return _check_ranks(ranks, size)


def _check_ranks(ranks: Iterable[int], size: int) -> list[int]:
    ranks = list(ranks)
    valid = f"a world of {size} has " + (f"ranks 0-{size - 1}" if size > 1 else "only rank 0")
    for rank in ranks:
        if isinstance(rank, bool) or not isinstance(rank, int) or not 0 <= rank < size:
            raise UsageError(f"there is no rank {rank!r}: {valid}")
    if not ranks:
        raise UsageError(f"no rank was chosen: {valid}")
    return sorted(set(ranks))
