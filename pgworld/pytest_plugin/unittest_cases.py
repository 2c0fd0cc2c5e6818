"""Makes a test of each of a marker's variants for a `unittest.TestCase`, which pytest cannot parametrize."""

from collections.abc import Generator
from typing import Any

import pytest
from _pytest.unittest import TestCaseFunction, UnitTestCase

from pgworld.pytest_plugin.marker import pytest_generate_tests, variants


class _VariantOfCase(TestCaseFunction):
    def _getinstance(self) -> Any:
        assert isinstance(self.parent, UnitTestCase)
        return self.parent.obj(self.originalname)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, UnitTestCase) and report.passed:
        report.result = [each for node in report.result for each in _expand(node)]
    return report


def _expand(node: Any) -> list[Any]:
    if not isinstance(node, TestCaseFunction) or not variants(node):
        return [node]
    method: Any = node
    metafunc = pytest.Metafunc(method, node._fixtureinfo, node.config, node.cls, node.module, _ispytest=True)
    pytest_generate_tests(metafunc)
    return [
        _VariantOfCase.from_parent(
            node.parent, name=f"{node.name}[{call.id}]", originalname=node.name, callspec=call
        )
        for call in metafunc._calls
    ]
