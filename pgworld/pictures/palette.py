"""Colours. None is the only sign of anything: each also has a label."""

from collections.abc import Sequence

# Paul Tol's "light" scheme, which is meant to lie under black text and to suit colour-blind eyes.
COLOURS = ("#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#99DDFF", "#AAAA00", "#BBCC33")
INK = "#1A1A1A"
GREY = "#DDDDDD"


def colour_of(rank: int) -> str:
    return COLOURS[rank % len(COLOURS)]


def background_of(ranks: Sequence[int], summed: bool = False) -> str:
    """CSS: a stack of sheets for ranks that hold copies, or slanted stripes for the terms of a sum."""
    colours = list(dict.fromkeys(map(colour_of, ranks[:64]))) or [GREY]
    plain = f"background-color:{colours[0]}"
    if summed:
        # Not a repeating gradient, which Jupyter strips from notebooks that it does not trust.
        stops = ",".join(f"{colours[at % len(colours)]} {5 * at}% {5 * at + 5}%" for at in range(20))
        return f"{plain};background-image:linear-gradient(135deg,{stops})"
    if len(ranks) < 2:
        return plain
    beneath = enumerate(map(colour_of, reversed(ranks[1:4])), 1)
    sheets = [
        f"inset -{5 * at - line}px -{5 * at - line}px {colour}"
        for at, own in beneath
        for line, colour in ((1, own), (0, "white"))
    ]
    depth = 5 * len(ranks[1:4])
    return f"{plain};box-shadow:{','.join(sheets)};padding:3px {8 + depth}px {3 + depth}px 8px"
