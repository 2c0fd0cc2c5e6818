"""Numbers and names as pictures write them."""

from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")
GAP = "…"
NOT_REAL = "Fake backend: shapes are right, but communicated values are not real."
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_TIME_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:.3g}"


def byte_unit(size: float) -> tuple[int, str]:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
    return 1024**power, _BYTE_UNITS[power]


def size_text(size: float) -> str:
    scale, unit = byte_unit(size)
    return f"{_three_digits(size / scale)} {unit}"


def time_unit(seconds: float) -> tuple[float, str]:
    return next((unit for unit in _TIME_UNITS if seconds >= unit[0]), _TIME_UNITS[-1])


def time_text(seconds: float) -> str:
    scale, unit = time_unit(seconds)
    return f"{_three_digits(seconds / scale)} {unit}" if seconds else "0"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shape_text(shape: Sequence[int] | None, dtype: Any = "") -> str:
    name = str(dtype or "").removeprefix("torch.")
    return name if shape is None else f"{name}[{', '.join(map(str, shape))}]"


def clipped(text: str, most: int = 100) -> str:
    """On one line, with the middle left out if it is long."""
    if len(text) > most:
        text = text[: most // 2] + GAP + text[-(most // 2) :]
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def elided(items: Sequence[T], most: int) -> list[T | None]:
    """The first and last of many items, with None for those between."""
    if len(items) <= most:
        return list(items)
    last = max(most // 4, 1)
    return [*items[: most // 2], None, *items[-last:]]


def dropped_notes(dropped: int) -> list[str]:
    verb = "was" if dropped == 1 else "were"
    note = f"{counted(dropped, 'older record')} {verb} dropped; raise trace_limit to keep more."
    return [note] if dropped else []


def value_lines(values: Any) -> list[str]:
    """Nested lists of numbers, or one number, in aligned columns. A blank line parts matrices."""

    def rows(item: Any) -> list[list[str]]:
        if not isinstance(item, list):
            return [[_number(item)]]
        if not item or not isinstance(item[0], list):
            return [list(map(_number, item))]
        parted = bool(item[0]) and isinstance(item[0][0], list)
        gap: list[list[str]] = [[]] * parted
        return [row for inner in item for row in gap + rows(inner)][parted:]

    table = rows(values)
    width = max((len(word) for row in table for word in row), default=0)
    return [" ".join(word.rjust(width) for word in row) for row in table]


def _number(value: Any) -> str:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) and (1e-2 <= abs(value) < 1e6 or not value):
        return str(int(value)) if value.is_integer() else f"{value:.2f}"
    return f"{value:.3g}"
