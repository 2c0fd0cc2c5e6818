"""The frame that every plot shares. pyplot is never used: ranks would share its current figure."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pgworld.pictures.palette import INK
from pgworld.scheduler import holding_turn
from pgworld.trace.extras import require

Paint = Callable[[Any], None]
PIXELS_PER_INCH = 96
FAINT = "#555555"
_LINE = 0.18
"""Inches for a line of text."""
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "text.color": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "svg.hashsalt": "pgworld",
}


@contextlib.contextmanager
def style() -> Iterator[None]:
    """matplotlib's settings belong to the process, so no other rank may run while they are changed."""
    with holding_turn(interruptible=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        with require("matplotlib.style", "This picture").context(["default", _STYLE]):
            yield


def figure(paint: Paint, size: tuple[float, float], title: str, subtitle: str, notes: Sequence[str]) -> Any:
    """On its own white card, which reads the same under any theme. `size` is that of the drawing alone."""
    from matplotlib.figure import Figure

    width, height = size
    above = textwrap.wrap(subtitle, int(width * 14))
    below = [line for note in notes for line in textwrap.wrap(note, int(width * 15.5))]
    top, bottom = 0.36 + _LINE * len(above), 0.06 + 0.85 * _LINE * len(below)
    height += top + bottom
    made = Figure((width, height), facecolor="white", layout="constrained")
    left = 0.12 / width
    made.get_layout_engine().set(rect=(left / 2, bottom / height, 1 - left, 1 - (top + bottom) / height))  # type: ignore[union-attr, call-arg]
    made.text(left, 1 - 0.1 / height, title, va="top", size=11, weight="bold")
    made.text(left, 1 - 0.33 / height, "\n".join(above), va="top")
    made.text(left, 0.07 / height, "\n".join(below), va="bottom", size=8, color=FAINT)
    paint(made)
    return made


def encode(made: Any, format: str) -> bytes:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    buffer = io.BytesIO()
    made.set_dpi(1.5 * PIXELS_PER_INCH)
    if format == "png":
        pixels, size = FigureCanvasAgg(made).print_to_buffer()
        image = Image.frombytes("RGBA", size, pixels).convert("RGB")
        # With a palette the file is a third of the size, and every saved notebook carries it.
        image.quantize(256, dither=Image.Dither.NONE).save(buffer, "png")
    else:
        made.savefig(buffer, format=format)
    return buffer.getvalue()
