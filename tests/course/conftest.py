"""Imports wait until a fixture needs them, since some environments that collect these tests lack Jupyter."""

import runpy
import types
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def course():
    """The script with which maintainers run the lessons."""
    return types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "notebooks/refresh.py")))
