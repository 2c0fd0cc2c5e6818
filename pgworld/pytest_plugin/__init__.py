"""The pytest plug-in."""

from typing import Any

import pytest

import pgworld


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "world(size, **options): run the test on every rank of a fresh world")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("world"):
        sizes, backends = _listed(marker.args[0] if marker.args else 4), _listed(marker.kwargs.get("backend"))
        if len(sizes) * len(backends) > 1:
            metafunc.fixturenames.append("_world")
            cases = [(size, backend) for size in sizes for backend in backends]
            metafunc.parametrize("_world", cases, ids=[f"{size}ranks-{backend}" for size, backend in cases])


def _case(item: Any) -> tuple[int, dict[str, Any]]:
    marker = item.get_closest_marker("world")
    plain = _listed(marker.args[0] if marker.args else 4)[0], _listed(marker.kwargs.get("backend"))[0]
    size, backend = item.callspec.params.get("_world", plain) if hasattr(item, "callspec") else plain
    return size, {"timeout": 300, **marker.kwargs, "backend": backend}


@pytest.fixture
def rank() -> None:
    """The calling rank."""


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """The number of ranks."""
    return _case(request.node)[0]


def _call(function: Any, **arguments: Any) -> None:
    import torch.distributed as dist

    function(**arguments | ({"rank": dist.get_rank()} if "rank" in arguments else {}))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not pyfuncitem.get_closest_marker("world"):
        return None
    size, options = _case(pyfuncitem)
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    with pgworld.World(size, **options) as world:
        world.run(_call, pyfuncitem.obj, **arguments)
    return True
