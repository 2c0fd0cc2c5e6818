"""The IPython extension: `%world`, `%%ranks` and `%autoranks`."""

from typing import Any


def load(shell: Any) -> None:
    """Loading again changes nothing, so a running world carries on."""
    # These bring IPython and torch. With the usual host loaded as well, `%world` has only to start ranks.
    import pgworld.hosts.threads  # noqa: F401
    from pgworld.notebook.magics import WorldMagics

    if "WorldMagics" not in shell.magics_manager.registry:
        shell.register_magics(WorldMagics)


def unload(shell: Any) -> None:
    if magics := shell.magics_manager.registry.pop("WorldMagics", None):
        magics.remove()
