"""`--forbid-skips` turns a skipped test into a failed one, unless it is marked `gpu`."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail tests that skip, except GPU tests")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return _forbid(report, item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _forbid(report, collector)


def _forbid(report, node):
    if report.skipped and node.config.getoption("--forbid-skips") and not node.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skips are forbidden: {report.longrepr}"
    return report
