"""A readout as tables, sentences and plots."""

from datetime import datetime

from penchant.reports.report import Plot, Report, Row, Section, Table
from penchant.reports.results.readout import ArmComparison, ModelTraffic, Readout
from penchant.reports.table import shown

NO_MODEL = "(no model)"
MOST_PLOTTED = 7


def report_of(readout: Readout) -> Report:
    young = f" {readout.young_impressions:,} of the items may yet get a click." * bool(
        readout.young_impressions
    )
    note = f"The 95% intervals allow for one user's pages being alike.{young}"
    rows = [_row(part) for model in readout.models for part in _parts(model)]
    sections = [Section("Live traffic", [Table("Items shown, and their clicks", rows, note, names=2)])]
    if readout.comparisons or readout.warnings:
        sentences = [
            *map(_sentence, readout.comparisons),
            *(f"Warning: {text}." for text in readout.warnings),
        ]
        table = Table(
            "Differences in click rate, in points", list(map(_comparison, readout.comparisons)), names=2
        )
        sections.append(Section("A/B", [table] if table.rows else [], conclusion=" ".join(sentences)))
    sections.append(Section("Over time", _plots(readout)))
    # Not the whole command line, whose store URL may hold a password.
    return Report("Live results", sections, command="penchant results", hardware={})


def _parts(model: ModelTraffic) -> list[ModelTraffic]:
    whole = len(model.versions) == 1 and model.versions[0].impressions == model.impressions
    return model.versions if whole else [model, *model.versions]


def _row(traffic: ModelTraffic) -> Row:
    return {
        "model": traffic.model or NO_MODEL,
        "version": "all" if traffic.version is None else str(traffic.version),
        "users": traffic.users,
        "shown": traffic.impressions,
        "clicks": traffic.clicks,
        "rate, %": 100 * traffic.rate,
        "interval": _range(traffic.interval),
        "predicted, %": traffic.predicted_rate and 100 * traffic.predicted_rate,
        "predicted / real": traffic.predicted_over_real,
        **{f"then {shown(behavior)}": count for behavior, count in traffic.behaviors.items()},
    }


def _comparison(each: ArmComparison) -> Row:
    return {
        "model": each.model,
        "baseline": each.baseline,
        "difference": 100 * each.difference,
        "interval": _range(each.interval),
        "lift, %": each.lift and 100 * each.lift,
        "verdict": each.verdict,
        "since": each.since,
    }


def _sentence(each: ArmComparison) -> str:
    model, baseline = shown(each.model), shown(each.baseline)
    if each.verdict == "not known yet":
        return f"Whether {model} or {baseline} gets more clicks is not known yet."
    return f"{model} is {each.verdict} than {baseline}."


def _range(interval: tuple[float, float]) -> str:
    return " to ".join(f"{100 * end:.2f}" for end in interval)


def _plots(readout: Readout) -> list[Plot]:
    began = datetime.fromisoformat(readout.periods[0].start)
    hours = {
        each.start: (datetime.fromisoformat(each.start) - began).total_seconds() / 3600
        for each in readout.periods
    }
    unit, length = ("Days", 24) if max(hours.values()) > 72 else ("Hours", 1)
    plots = []
    for name, title, label, value in (
        ("rate", "Click rate", "%", lambda each: 100 * each.rate),
        (
            "calibration",
            "Predicted over real clicks",
            "Ratio",
            lambda each: _ratio(each.predicted_rate, each.rate),
        ),
        ("shown", "Items shown", "In each period", lambda each: each.impressions),
    ):
        series: dict[str, list] = {}
        for model in readout.models[:MOST_PLOTTED]:
            own = [each for each in readout.periods if each.model == model.model and value(each) is not None]
            if own:
                series[shown(model.model or NO_MODEL)] = [
                    (hours[each.start] / length, value(each)) for each in own
                ]
        if series:
            plots.append(Plot(name, title, f"{unit} from {began:%Y-%m-%d %H:%M} UTC", label, series))
    return plots


def _ratio(predicted: float | None, real: float) -> float | None:
    return predicted / real if predicted is not None and real else None
