"""Describes a rank's value as text or HTML, without starting a collective or waiting for one."""

import base64
import contextlib
import html
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pgworld.patching import Patches, is_imported
from pgworld.source import ipython_shell

_METHODS = {
    "text/html": "_repr_html_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}


def _describe_dtensor(value: Any) -> str:
    local = repr(value._local_tensor)
    start, gap = ("\n", ",\n") if "\n" in local else ("", ", ")
    return f"DTensor({start}local={local}{gap}placements={value.placements}, shape={tuple(value.shape)})"


def _describe_pending(value: Any) -> str:
    return f"AsyncCollectiveTensor({value.elem!r}{'' if value.completed else ', not yet waited for'})"


_DESCRIBERS = {
    "torch.distributed.tensor._api:DTensor.__repr__": _describe_dtensor,
    "torch.distributed._functional_collectives:AsyncCollectiveTensor.__repr__": _describe_pending,
}


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """torch's own `repr` of these waits. Replacing it reaches them inside any container or object."""
    patches, thread = Patches(), threading.current_thread()

    def on_this_thread(describe: Callable[[Any], str]) -> Callable[..., str]:
        return lambda original, value: (describe if threading.current_thread() is thread else original)(value)

    try:
        for path, describe in _DESCRIBERS.items():
            if is_imported(path.partition(":")[0]):
                patches.wrap(path, on_this_thread(describe))
        yield
    finally:
        patches.undo()


def safe_repr(value: Any) -> str:
    """`repr`, except that it never waits for a collective and never raises."""
    try:
        with without_waiting():
            return repr(value)
    except Exception as error:  # It may need its rank's variables or groups.
        reason = str(error).partition("\n")[0]
        return f"<{type(value).__name__}, whose repr raised {type(error).__name__}: {reason}>"


def same_data(first: Any, second: Any) -> bool:
    """For two values of one `repr`: False if they hold tensors that differ where it rounds or abridges."""
    torch = sys.modules.get("torch")
    if torch is None or first is second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return all(map(same_data, first, second))
    first, second = (getattr(value, "_local_tensor", value) for value in (first, second))
    for value in (first, second):
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return True
        if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
            return True
    first, second = first.detach(), second.detach().to(first.device)
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(
        ((first == second) | (first != first) & (second != second)).all()
    )


def rich_html(value: Any) -> str | None:
    """The value's own HTML or picture, if it has one."""
    if isinstance(value, type):
        return None
    # As in IPython, a rich form that fails leaves the text.
    with contextlib.suppress(Exception), without_waiting():
        bundle = _content(getattr(value, "_repr_mimebundle_", None), include=None, exclude=None) or {}
        for kind, method in _METHODS.items():
            data = bundle.get(kind) or _content(_registered(kind, value) or getattr(value, method, None))
            if data and isinstance(data, str | bytes):
                return data if kind == "text/html" and isinstance(data, str) else _image(kind, data)
    return None


def _content(method: Any, **arguments: Any) -> Any:
    result = method(**arguments) if callable(method) else None
    return result[0] if isinstance(result, tuple) else result  # The rest is metadata.


def _registered(kind: str, value: Any) -> Callable[[], Any] | None:
    """IPython draws some types, such as matplotlib's figures, by functions that were registered with it."""
    shell = ipython_shell()
    with contextlib.suppress(KeyError):
        if shell:
            draw = shell.display_formatter.formatters[kind].lookup(value)
            return lambda: draw(value)
    return None


def _image(kind: str, data: str | bytes) -> str:
    if isinstance(data, bytes) or kind == "image/svg+xml":
        data = base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
    return f'<img style="max-width:100%" src="data:{kind};base64,{html.escape(data)}">'


def drawn_together(values: Sequence[Any]) -> bool:
    """Whether these are ranks' traces or memory records, which make one chart between them."""
    module = sys.modules.get("pgworld.trace.drawable")
    kinds = {type(value) for value in values}
    return module is not None and len(kinds) == 1 and issubclass(kinds.pop(), module.Drawable)
