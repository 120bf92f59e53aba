"""A readout as sentences, tables and plots. It opens with the answer."""

import math
import textwrap
from collections.abc import Callable

from penchant.records.feedback import CLICK
from penchant.records.timestamps import iso_time
from penchant.reports.report import Plot, Report, Row, Section, Table
from penchant.reports.results.ab_tests import ABTest, Arm, ArmComparison, Difference
from penchant.reports.results.readout import Readout
from penchant.reports.results.statistics import ERROR_RATE, LEAST_USERS, Interval
from penchant.reports.results.tallies import VALUE
from penchant.reports.results.traffic import ModelTraffic, Period, PeriodSeries
from penchant.reports.table import shown

NO_MODEL = "(no model)"
MOST_PLOTTED = 7
UNITS = "Rates are in percent of the items shown, and the value is for each user."
NO_TEST = (
    "No page belongs to one, so no winner is named. To start one, serve with --split, and record "
    "rankings that name no model."
)


def report_of(readout: Readout, by_model: PeriodSeries, by_arm: PeriodSeries | None, command: str) -> Report:
    warnings = [f"Warning: {text}." for text in readout.warnings]
    if by_arm:
        test, *earlier = readout.tests
        title = f"{_measure(readout.target)}, by arm"
        plots = _plot("arms", title, by_arm, [arm.arm for arm in test.arms], _rate(readout.target))
        answer = " ".join([_answer(test, readout.target), *warnings])
        sections = [Section(f"Test {shown(test.test)}", [*_tables(test), *plots], conclusion=answer)]
        for test in earlier:
            answer = " ".join(
                [_answer(test, readout.target), *(f"Warning: {text}." for text in test.warnings)]
            )
            sections.append(Section(f"Test {shown(test.test)}", _tables(test), answer))
    else:
        sections = [Section("No test", [], conclusion=" ".join([NO_TEST, *warnings]))]
    names = [model.model for model in readout.models]
    plots = [
        *_plot("rate", f"{_measure(CLICK)}, by model", by_model, names, _rate(CLICK)),
        *_plot(
            "calibration", "Real over predicted", by_model, names, lambda each: each.real_over_predicted, 1
        ),
        *_plot("shown", "Items shown in each period", by_model, names, lambda each: each.impressions),
    ]
    sections += [Section("Live traffic", _traffic_tables(readout)), Section("Over time", plots)]
    return Report("Live results", sections, command=command, hardware={})


def text_of(report: Report) -> str:
    blocks = []
    for section in report.sections:
        if answer := section.conclusion or section.introduction:
            blocks.append(textwrap.fill(f"{section.title}: {answer}", 100, break_on_hyphens=False))
        blocks += [part.text() for part in section.parts if isinstance(part, Table)]
    return "\n\n".join(blocks)


def _answer(test: ABTest, target: str) -> str:
    arms = {arm.arm: arm for arm in test.arms}
    sentences = [_sentence(each, arms[each.model], test.arms[0], target) for each in test.comparisons]
    if not sentences:
        sentences = ["The winner is not known yet: fewer than two arms have users of their own."]
    users = sum(arm.users for arm in test.arms)
    since, until = (moment[:16].replace("T", " ") for moment in (test.since, test.until))
    sentences.append(f"That is on {users:,} users, from {since} to {until} UTC.")
    if test.users_left_out:
        sentences.append(f"Another {test.users_left_out:,} saw more than one arm, and are left out.")
    return " ".join(sentences)


def _sentence(each: ArmComparison, arm: Arm, baseline: Arm, target: str) -> str:
    name, other = shown(each.model), shown(each.baseline)
    what = {CLICK: "clicks", VALUE: "value for each user"}.get(target, shown(target))
    unknown = f"Whether {name} or {other} is better in {what} is not known yet"
    if min(arm.users, baseline.users) < LEAST_USERS:
        return f"{unknown}: each arm needs {LEAST_USERS} users."
    if not (arm.outcomes[target].total or baseline.outcomes[target].total):
        return f"{unknown}: neither has had any."
    lift, interval = _lift(each, baseline, target)
    amount = f"{lift}, with a {1 - ERROR_RATE:.0%} interval of {interval}."
    if each.verdict == "not known yet":
        return f"{unknown}. So far {name} is at {amount}"
    return f"{name} is {each.verdict} than {other} in {what}: {amount}"


def _lift(found: Difference, baseline: Arm, outcome: str) -> tuple[str, str]:
    """With its interval. Over a baseline of nothing there is no lift, so it is then the difference."""
    rate, unit = baseline.outcomes[outcome].rate, "" if outcome == VALUE else " points"
    lift, low, high = (
        f"{figure / rate:+.1%}" if rate > 0 else f"{figure * _scale(outcome):+.3g}{unit}"
        for figure in (found.difference, *found.interval)
    )
    return lift, f"{low} to {high}"


def _tables(test: ABTest) -> list[Table]:
    differences: list[Row] = [
        {
            "outcome": outcome,
            "arm": each.model,
            "verdict": found.verdict,
            **dict(zip(("lift", "interval"), _lift(found, test.arms[0], outcome), strict=True)),
        }
        for each in test.comparisons
        for outcome, found in each.outcomes.items()
    ]
    outcomes: list[Row] = [
        {
            "outcome": outcome,
            "arm": arm.arm,
            "total": found.total if outcome == VALUE else round(found.total),
            "rate": found.rate * _scale(outcome),
            "interval": _range(found.interval, outcome),
        }
        for arm in test.arms
        for outcome, found in arm.outcomes.items()
    ]
    order = list(dict.fromkeys(row["outcome"] for row in outcomes))
    outcomes.sort(key=lambda row: order.index(row["outcome"]))
    arms: list[Row] = [
        {"arm": arm.arm, "users": arm.users, "shown": arm.impressions, "versions": _versions(arm)}
        for arm in test.arms
    ]
    against = f"Against {shown(test.arms[0].arm)}" if test.arms else ""
    tables = [
        Table(against, differences, "These intervals hold however often you look.", names=2),
        Table("Outcomes", outcomes, f"{UNITS} These intervals are for one look.", names=2),
        Table("Arms", arms),
    ]
    return [table for table in tables if table.rows]


def _versions(arm: Arm) -> str:
    def listed(numbers: list[int]) -> str:
        if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
            return f"{numbers[0]} to {numbers[-1]}"
        return ", ".join(map(str, numbers))

    return "; ".join(f"{model} {listed(numbers)}".rstrip() for model, numbers in arm.versions.items())


def _traffic_tables(readout: Readout) -> list[Table]:
    parts = [part for model in readout.models for part in _parts(model)]
    note = "Models that served at different times cannot be compared by these rates."
    if readout.young_impressions:
        note += f" {readout.young_impressions:,} of the items may yet get a click."
    if readout.events_without_page:
        note += f" {readout.events_without_page:,} events found no page."
    traffic = Table("Items shown, and their clicks", list(map(_traffic_row, parts)), note, names=2)
    rows = [
        {
            **_names(part),
            "outcome": outcome,
            "predicted, %": 100 * each.predicted_rate,
            "real so far, %": 100 * each.real_rate,
            "predicted / real": each.predicted_over_real,
        }
        for part in parts
        for outcome, each in part.predictions.items()
    ]
    note = "The ratio allows for what is still to come, by the delays that have been seen so far."
    return [traffic, Table("Predictions", rows, note, names=3)] if rows else [traffic]


def _parts(model: ModelTraffic) -> list[ModelTraffic]:
    whole = len(model.versions) == 1 and model.versions[0].impressions == model.impressions
    return model.versions if whole else [model, *model.versions]


def _names(traffic: ModelTraffic) -> Row:
    version = "all" if traffic.version is None else str(traffic.version)
    return {"model": traffic.model or NO_MODEL, "version": version}


def _traffic_row(traffic: ModelTraffic) -> Row:
    return {
        **_names(traffic),
        "users": traffic.users,
        "shown": traffic.impressions,
        "clicks": traffic.clicks,
        "rate, %": 100 * traffic.rate,
        "interval": _range(traffic.interval, CLICK),
        **{f"then {shown(name)}": count for name, count in traffic.behaviors.items() if name != CLICK},
    }


def _scale(outcome: str) -> int:
    return 1 if outcome == VALUE else 100


def _range(interval: Interval, outcome: str) -> str:
    return " to ".join(shown(end * _scale(outcome)) for end in interval)


def _measure(outcome: str) -> str:
    if outcome == VALUE:
        return "Value for each item shown"
    return "Click rate, %" if outcome == CLICK else f"Rate of {shown(outcome)}, %"


def _rate(outcome: str) -> Callable[[Period], float]:
    return lambda period: period.rate * _scale(outcome)


def _plot(
    name: str,
    title: str,
    timeline: PeriodSeries,
    lines: list[str | None] | list[str],
    value: Callable[[Period], float | None],
    reference: float | None = None,
) -> list[Plot]:
    """No plot if there is nothing to draw. A period without pages is a gap in its line."""
    length = timeline.length
    starts = list(map(iso_time, range(timeline.since // length * length, timeline.until + 1, length)))
    values = {(period.model, period.start): value(period) for period in timeline.periods}
    series = {}
    for line in lines[:MOST_PLOTTED]:
        points = [(start, values.get((line, start))) for start in starts]
        if any(y is not None for _, y in points):
            series[shown(line or NO_MODEL)] = [(x, math.nan if y is None else y) for x, y in points]
    return [Plot(name, title, "", "", series, "dates", reference=reference)] if series else []
