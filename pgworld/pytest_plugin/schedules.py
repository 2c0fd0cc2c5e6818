"""`--world-schedules`: runs a test again and again, with fresh fixtures, and reports it once."""

import shlex
from typing import Any

import pytest
from _pytest.runner import call_and_report

from pgworld.errors import UsageError
from pgworld.pytest_plugin.marker import SCHEDULE, on_threads, settings


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: Any, nextitem: pytest.Item | None) -> bool | None:
    count = item.config.option.world_schedules
    if not count or item.config.getoption("setuponly", False) or not _is_free(item):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    teardowns = []
    for schedule in range(count):
        item.stash[SCHEDULE] = schedule
        _reset(item)
        reports = [call_and_report(item, "setup", log=False)]
        if reports[0].passed:
            reports.append(call_and_report(item, "call", log=False))
        last = schedule == count - 1 or not _found_nothing(reports[-1])
        if last:
            for report in reports:
                item.ihook.pytest_runtest_logreport(report=report)
        stopping = item.session.shouldfail or item.session.shouldstop
        # Naming the parent as the next item keeps the fixtures of wider scope.
        following = item.parent if not last else None if stopping else nextitem
        teardowns.append(call_and_report(item, "teardown", log=False, nextitem=following))
        if last:
            break
    item.ihook.pytest_runtest_logreport(report=next((r for r in teardowns if r.failed), teardowns[-1]))
    item._request, item.funcargs = False, None
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _is_free(item: pytest.Item) -> bool:
    """Whether the test has a world whose schedule is there to be chosen."""
    if SCHEDULE in item.stash:
        del item.stash[SCHEDULE]
    try:
        options = settings(item) if isinstance(item, pytest.Function) else None
    except UsageError:
        return False
    return options is not None and on_threads(options) and options["schedule"] is None


def _found_nothing(report: pytest.TestReport) -> bool:
    """A test that is expected to fail need do so under only one schedule."""
    return report.passed or str(report.longrepr).startswith("[XPASS(strict)]")


def _reset(item: Any) -> None:
    item._initrequest()
    item._report_sections.clear()
    if item.cls is not None and item.stash[SCHEDULE]:
        vars(item).pop("_instance", None)
        item._obj = None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    failed = [report for report in terminalreporter.getreports("failed") if hasattr(report, "world_schedule")]
    if failed and terminalreporter.config.option.world_schedules:
        terminalreporter.section("to repeat these interleavings")
        for report in failed:
            test = shlex.quote(terminalreporter.config.cwd_relative_nodeid(report.nodeid))
            terminalreporter.line(f"pytest {test} --world-schedule={report.world_schedule}")
