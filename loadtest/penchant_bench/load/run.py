"""`penchant load` from end to end: seed, send, report, judge, and clean up whatever happens."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from penchant.errors import UserError
from penchant.reports.report import Report, Section, Table
from penchant_bench.load import population, tables
from penchant_bench.load.api import Api
from penchant_bench.load.profile import Profile
from penchant_bench.load.thresholds import Thresholds, search
from penchant_bench.load.trial import LoadTrial, TrialSettings, run_trial


def load_test(
    url: str,
    profile: Profile,
    settings: TrialSettings,
    thresholds: Thresholds,
    search_steps: int,
    out: Path | None,
) -> bool:
    """Whether every threshold was met."""
    report = Report("Penchant load test")
    _write(out, "ab", b"")  # finds a bad path before the long work, and keeps earlier results until then
    with Api(url) as api:
        plan = population.make_plan(api, profile)

        def run(rate: float) -> LoadTrial:
            return run_trial(api, plan, replace(profile, rate=rate), settings)

        try:
            population.seed(api, plan, profile)
            if search_steps:
                parts, missed = _find_rate(run, thresholds, search_steps)
            else:
                parts, missed = _judge(run(profile.rate), thresholds)
            report.sections.append(Section("Results", parts))
            print(report.sections[0].text(), flush=True)
            _write(out, "wb", report.json())
        finally:
            population.remove(api, plan.run)
    return not missed


def _judge(trial: LoadTrial, thresholds: Thresholds) -> tuple[list[Table], list[str]]:
    missed = thresholds.missed_by(trial.outcome) + thresholds.too_slow(trial.outcome.throughput)
    return [*tables.of_trial(trial), _verdict([], missed, trial)], missed


def _find_rate(
    run: Callable[[float], LoadTrial], thresholds: Thresholds, steps: int
) -> tuple[list[Table], list[str]]:
    trials, best = search(run, thresholds, steps)
    if best is None:
        found = []
        missed = ["no rate that was tried met the thresholds", *thresholds.missed_by(trials[-1].outcome)]
    else:
        found, missed = [f"{best.rate:,.1f} requests a second"], thresholds.too_slow(best.rate)
    # The trial that ended the search is the slowest that failed, or else the closed loop.
    failed = [trial for trial in trials[1:] if thresholds.missed_by(trial.outcome)]
    ceiling = failed[-1] if failed else trials[0]
    shown = tables.of_trial(best or trials[-1])
    return [tables.of_search(trials, thresholds), *shown, _verdict(found, missed, ceiling)], missed


def _verdict(highest: list[str], missed: list[str], limiting: LoadTrial) -> Table:
    findings = {
        "highest rate": highest,
        "the generator was a limit": limiting.outcome.generator_limits(),
        "missed": missed,
        "passed": [] if missed else ["every threshold was met"],
    }
    return Table(
        "Verdict", [{"finding": name, "detail": each} for name, all in findings.items() for each in all]
    )


def _write(out: Path | None, mode: str, content: bytes) -> None:
    try:
        if out:
            with out.open(mode) as file:
                file.write(content)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}. Choose another --out") from error
