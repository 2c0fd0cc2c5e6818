"""Imports what only the `notebook` extra installs."""

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"{purpose} needs {package}. Install it with: pip install 'pgworld[notebook]'", name=package
        ) from error
