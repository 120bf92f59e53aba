"""`penchant bench`: run suites, print each one's tables, and save the report."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from time import perf_counter

from penchant.errors import Unavailable
from penchant.reports.report import Report, Section
from penchant.reports.timing import Disagreement
from penchant_bench.speed import ADDED_BY_FLAGS, SUITES
from penchant_bench.speed.fixtures import Fixtures


def run_suites(names: Sequence[str], fixtures: Fixtures, out: Path) -> None:
    """If a suite fails, the others still run and are reported."""
    title = "Penchant benchmarks" + fixtures.size("", quick=": a --quick run, whose figures mean nothing")
    report, failures = Report(title), []
    print(title)
    print("\n".join(f"{name}: {value}" for name, value in report.hardware.items()), flush=True)
    try:
        with fixtures:
            for name in names:
                print(f"running {name}", file=sys.stderr)
                started = perf_counter()
                try:
                    section = run_suite(name, fixtures)
                except (Unavailable, Disagreement) as error:
                    failures.append(f"the suite {name} failed: {error}")
                    continue
                report.sections.append(section)
                print(f"\n{section.text()}\n", flush=True)
                print(f"{name} took {perf_counter() - started:.0f} s", file=sys.stderr)
    finally:
        if report.sections:
            print(f"wrote {report.save(out)}, with its JSON and plots beside it", file=sys.stderr)
    if failures:
        raise Unavailable("\n".join(failures))


def run_suite(name: str, fixtures: Fixtures) -> Section:
    module = ADDED_BY_FLAGS.get(name) or SUITES[name].module
    return getattr(import_module(f"penchant_bench.speed.suites.{module}"), name)(fixtures)
