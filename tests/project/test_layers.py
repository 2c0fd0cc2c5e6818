"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import pgworld
import pgworld.backend

ROOT = Path(__file__).parents[2]
# A module may import from its own layer and from those below.
LAYERS = [
    "__init__ __main__ cli shell doctor demo notebook pytest_plugin testing conformance backend",
    "pictures measuring",
    "launch world",
    "hosts",
    "collectives",
    "isolation",
    "scheduler",
    "trace options per_rank reprs flags failures faults operations rank_sets source patching errors",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def imports_of(node, everywhere):
    """With `everywhere`, also those inside functions. Never those for type checkers alone."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif "TYPE_CHECKING" not in ast.unparse(getattr(child, "test", None) or ast.Pass()) and (
            everywhere or not isinstance(child, ast.FunctionDef)
        ):
            yield from imports_of(child, everywhere)


def modules(folder, everywhere=True):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for name in imports_of(ast.parse(path.read_text(encoding="utf-8")), everywhere):
            yield path.relative_to(ROOT), name.split(".")


def test_no_layer_imports_a_higher_one():
    upward = [
        f"{path} imports {'.'.join(name)}"
        for path, name in modules("pgworld", everywhere=False)
        if name[0] == "pgworld"
        and DEPTH.get(name[1] if name[1:] else "", 0) < DEPTH[Path(path.parts[1]).stem]
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("folder", "package"), [("pgworld", "pgworld_backends"), ("pgworld/scheduler", "torch")]
)
def test_what_is_never_imported(folder, package):
    assert [path for path, name in modules(folder) if name[0] == package] == []


def test_backends_use_only_public_names():
    used = {".".join(name[1:]) for _, name in modules("backends") if name[0] == "pgworld"}
    assert used and used <= {*pgworld.__all__, *(f"backend.{name}" for name in pgworld.backend.__all__)}
