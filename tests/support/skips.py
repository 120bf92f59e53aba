"""`--forbid-skips` turns a skipped test into a failed one, unless it needs certain hardware."""

import pytest

from penchant.engines.cpu_kernel import INTEGER_PRODUCTS

HARDWARE = ("gpu", "vnni")


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail tests that skip, except for hardware")


def pytest_runtest_setup(item):
    if item.get_closest_marker("vnni") and not INTEGER_PRODUCTS:
        pytest.skip("needs a CPU with VNNI")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return _forbid(report, item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _forbid(report, collector)


def _forbid(report, node):
    is_excused = any(map(node.get_closest_marker, HARDWARE))
    if report.skipped and node.config.getoption("--forbid-skips") and not is_excused:
        report.outcome, report.longrepr = "failed", f"skips are forbidden: {report.longrepr}"
    return report
