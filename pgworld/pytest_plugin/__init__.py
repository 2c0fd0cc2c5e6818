"""The pytest plug-in: `@pytest.mark.world(4)` runs a test on every rank of a fresh world.

pytest loads this for every run, so whatever needs torch is imported only once a marked test is set up.
"""

import unittest
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from pgworld.pytest_plugin import fixtures, marker
from pgworld.pytest_plugin.fixtures import pytest_fixture_setup, rank, world_size
from pgworld.pytest_plugin.flags import default_timeout, pytest_addoption
from pgworld.pytest_plugin.marker import pytest_generate_tests
from pgworld.pytest_plugin.schedules import pytest_runtest_protocol, pytest_terminal_summary
from pgworld.pytest_plugin.unittest_cases import pytest_make_collect_report

__all__ = [
    "pytest_addoption",
    "pytest_fixture_setup",
    "pytest_generate_tests",
    "pytest_make_collect_report",
    "pytest_runtest_protocol",
    "pytest_terminal_summary",
    "rank",
    "world_size",
]
__tracebackhide__ = True
_MARKED = pytest.StashKey[bool]()
_PREPARED = pytest.StashKey[ExitStack]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    default_timeout(config)  # A bad setting stops the run here.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: Any) -> Generator[None, None, None]:
    yield
    if _MARKED not in item.stash:
        fixtures.check_unmarked(item)
    elif hasattr(item.obj, "hypothesis"):
        from pgworld.pytest_plugin.examples import adjust_settings

        adjust_settings(item)


@pytest.hookimpl(specname="pytest_runtest_setup")
def pytest_runtest_setup_marker(item: pytest.Item) -> None:
    """This comes after the skip marks, and before the fixtures."""
    if not isinstance(item, pytest.Function) or not marker.find_marker(item):
        return
    options = marker.checked_options(item)
    item.stash[_MARKED] = True
    if options.host == "threads" and _PREPARED not in item.config.stash:
        from pgworld.pytest_plugin.between_tests import prepare_for_threads

        item.config.stash[_PREPARED] = prepare_for_threads()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: Any) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        again = nextitem is item.parent  # Under another schedule.
        beside = nextitem and nextitem.parent is item.parent
        if _PREPARED in item.config.stash and not (again or (beside and marker.find_marker(nextitem))):
            pytest_unconfigure(item.config)


def pytest_unconfigure(config: pytest.Config) -> None:
    if _PREPARED in config.stash:
        config.stash[_PREPARED].close()
        del config.stash[_PREPARED]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if _MARKED not in pyfuncitem.stash:
        return None
    from pgworld.pytest_plugin.calling import call_function

    call_function(pyfuncitem)
    return True


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    if _MARKED not in item.stash or not isinstance(item.instance, unittest.TestCase):
        return (yield)
    from pgworld.pytest_plugin.calling import on_ranks

    with on_ranks(item):
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and _MARKED in item.stash:
        from pgworld.pytest_plugin.failures import add_to_report

        add_to_report(item, report)
    return report
