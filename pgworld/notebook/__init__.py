"""The IPython extension: `%world`, `%%ranks` and `%autoranks`."""

from typing import Any

from pgworld.notebook.magics import WorldMagics


def load(shell: Any) -> None:
    """Loading again changes nothing, so a running world carries on."""
    if WorldMagics.__name__ not in shell.magics_manager.registry:
        shell.register_magics(WorldMagics)


def unload(shell: Any) -> None:
    if magics := shell.magics_manager.registry.pop(WorldMagics.__name__, None):
        magics.remove()
