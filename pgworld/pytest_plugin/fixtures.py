"""`rank`, `world_size`, and the fixtures that wait to be run on the ranks."""

from typing import Any, NoReturn

import pytest

from pgworld.pytest_plugin.marker import settings
from pgworld.pytest_plugin.on_rank import Deferred, current_rank
from pgworld.testing.fixtures import is_rank_fixture

_DEFERS = pytest.StashKey[bool]()


@pytest.fixture
def rank(request: pytest.FixtureRequest) -> Any:
    """The number of the rank that runs the test. Needs `@pytest.mark.world`."""
    return _defer(request, Deferred("rank", current_rank, {}))


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> Any:
    """How many ranks run the test. Needs `@pytest.mark.world`."""
    options = settings(request.node)
    return options["world_size"] if options else _defer(request, Deferred("world_size", int, {}))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: "pytest.FixtureDef[Any]", request: Any) -> Deferred | None:
    """A fixture runs on the ranks if it was declared so, or needs something that only ranks have."""
    declared = is_rank_fixture(fixturedef.func)
    if not declared and _DEFERS not in request.node.stash:
        return None
    arguments = {name: request.getfixturevalue(name) for name in fixturedef.argnames}
    if not declared:
        needs = [name for name, value in arguments.items() if isinstance(value, Deferred)]
        if not needs:
            return None
        if not settings(request.node):
            fixturedef.cached_result = (None, fixturedef.cache_key(request), None)  # So that it is finalized.
            _refuse(needs[0])
    function: Any = fixturedef.func
    method = hasattr(function, "__self__") and isinstance(request.instance, type(function.__self__))
    deferred = Deferred(fixturedef.argname, function.__func__ if method else function, arguments, method)
    fixturedef.cached_result = (deferred, fixturedef.cache_key(request), None)
    return _defer(request, deferred)


def _defer(request: pytest.FixtureRequest, deferred: Deferred) -> Deferred:
    if not settings(request.node) and deferred.name not in request.node.fixturenames:
        _refuse(deferred.name)
    request.node.stash[_DEFERS] = True
    return deferred


def check_unmarked(item: Any) -> None:
    """An autouse rank fixture passes over a test without the marker. Asking for one is a mistake."""
    if _DEFERS in item.stash:
        used = [name for marker in item.iter_markers("usefixtures") for name in marker.args]
        for name in (*item._fixtureinfo.argnames, *used):
            if isinstance(item.funcargs.get(name), Deferred):
                _refuse(name)


def _refuse(name: str) -> NoReturn:
    pytest.fail(
        f"the fixture {name!r} has a value only in a world of ranks, and this test has no world marker. "
        "Add one, such as @pytest.mark.world(4).",
        pytrace=False,
    )
