"""A picture, in the forms that notebooks, terminals and files take."""

import base64
import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pgworld.errors import UsageError
from pgworld.pictures import palette, plotting
from pgworld.pictures.blocks import Block, lines_of
from pgworld.source import ipython_shell
from pgworld.trace.extras import require


class Picture:
    """`text` and `html` are its forms, and `data` holds the facts that it shows."""

    def __init__(
        self,
        title: str,
        subtitle: str = "",
        blocks: Sequence[Block] = (),
        notes: Sequence[str] = (),
        data: dict[str, Any] | None = None,
    ) -> None:
        self.title, self.subtitle, self.blocks, self.notes = title, subtitle, blocks, notes
        self.data = data or {}
        self._shown_in: int | None = None
        """The cell in which `show` displayed it, until that cell echoes it. 0 outside IPython."""

    @property
    def text(self) -> str:
        heading = [line for line in (self.title, self.subtitle) if line]
        return "\n\n".join("\n".join(part) for part in (heading, lines_of(self.blocks), self.notes) if part)

    @property
    def html(self) -> str:
        return _render(page=self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the form that the file's suffix names."""
        target = Path(path).expanduser()
        forms, suffix = self._forms(), target.suffix.lower()
        if suffix not in forms:
            raise UsageError(f"this picture can be saved as {', '.join(forms)}, not as {target.name!r}")
        target.write_bytes(forms[suffix]())

    def _forms(self) -> dict[str, Callable[[], bytes]]:
        head = '<!doctype html><meta charset="utf-8"><body style="font:14px sans-serif">'
        return {".html": lambda: (head + self.html).encode(), ".txt": lambda: f"{self.text}\n".encode()}

    def _bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"text/plain": self.text, "text/html": self.html}, {}

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        return self._bundle()

    def _display(self) -> None:
        shell = ipython_shell()
        if shell is not None and "text/html" in shell.display_formatter.active_types:
            from IPython.display import display

            bundle, metadata = self._bundle()
            display(bundle, metadata=metadata, raw=True)
        else:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(self.text.encode(encoding, "replace").decode(encoding))

    def _show(self) -> None:
        self._display()
        self._shown_in = getattr(ipython_shell(), "execution_count", 0)

    def _is_echo(self, cell: int) -> bool:
        shown_in, self._shown_in = self._shown_in, None
        return shown_in == cell

    def _ipython_display_(self) -> None:
        if not self._is_echo(getattr(ipython_shell(), "execution_count", -1)):
            self._display()

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        # Python's own prompt echoes what `show` returns, and `show` has printed it already.
        return "" if hasattr(sys, "ps1") and ipython_shell() is None and self._is_echo(0) else self.text


class Page(Picture):
    """Tiles and tables, which take the notebook's theme."""

    def _repr_html_(self) -> str:
        return self.html


class Plot(Picture):
    """Drawn by matplotlib, when first needed. Its blocks are only its text form."""

    def __init__(self, paint: plotting.Paint, size: tuple[float, float], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._paint, self._size = paint, size

    def figure(self) -> Any:
        """A new matplotlib `Figure`, which pyplot does not know of."""
        with plotting.style():
            return plotting.figure(self._paint, self._size, self.title, self.subtitle, self.notes)

    @functools.cached_property
    def png(self) -> bytes:
        return self._image("png")

    @property
    def html(self) -> str:
        return _render(page=self, image=base64.b64encode(self.png).decode(), width=self._width)

    @property
    def _width(self) -> int:
        return round(self._size[0] * plotting.PIXELS_PER_INCH)

    def _image(self, format: str) -> bytes:
        with plotting.style():
            return plotting.encode(self.figure(), format)

    def _forms(self) -> dict[str, Callable[[], bytes]]:
        images = {f".{format}": functools.partial(self._image, format) for format in ("png", "svg", "pdf")}
        return {**images, **super()._forms()}

    def _bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        # No HTML: viewers that do not trust a notebook would prefer it, and strip the image from it.
        image = base64.b64encode(self.png).decode()
        return {"text/plain": self.text, "image/png": image}, {"image/png": {"width": self._width}}


@functools.cache
def _template() -> Any:
    jinja2 = require("jinja2", "A picture's HTML form")
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(
        "page.html", globals={"background_of": palette.background_of, "ink": palette.INK}
    )


def _render(**values: Any) -> str:
    return re.sub(r">\n+<", "><", _template().render(values)).strip()
