"""Colours. None is the only sign of anything: each also has a label."""

from collections.abc import Sequence

# Paul Tol's "light" scheme, which is meant to lie under black text and to suit colour-blind eyes.
COLOURS = ("#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#99DDFF", "#AAAA00", "#BBCC33")
INK = "#1A1A1A"
GREY = "#DDDDDD"


def colour_of(rank: int) -> str:
    return COLOURS[rank % len(COLOURS)]


def background_of(ranks: Sequence[int], summed: bool = False) -> str:
    """CSS: a band for each rank that holds a copy, or slanted stripes for the terms of a sum."""
    colours = list(dict.fromkeys(map(colour_of, ranks[: 8 * len(COLOURS)])))
    if len(colours) < 2:
        return f"background-color:{colours[0] if colours else GREY}"
    width, unit = (7, "px") if summed else (100 / len(colours), "%")
    stops = ",".join(
        f"{colour} {place * width:.4g}{unit},{colour} {(place + 1) * width:.4g}{unit}"
        for place, colour in enumerate(colours)
    )
    gradient = "repeating-linear-gradient(135deg" if summed else "linear-gradient(90deg"
    return f"background-color:{colours[0]};background-image:{gradient},{stops})"
