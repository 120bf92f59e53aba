"""What being serial costs, and the models that pull it apart from reading the history per candidate."""

from collections.abc import Sequence
from typing import Any

from penchant import Model
from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.table import shown
from penchant_bench import sweep
from penchant_bench.fixtures import Fixtures
from penchant_train.models.random_weights import REFERENCE

# Name: kind, further settings, its serial loops, and whether it reads the history per candidate.
CORNERS: dict[str, tuple[str, dict[str, Any], str, bool]] = {
    "DIEN": ("dien", {}, "per candidate", True),
    "DIEN, scan": ("dien", {"evolution": "scan"}, "per user", True),
    "DIN": ("din", {}, "none", True),
    "GRU": ("dien", {"evolution": "gru"}, "per user", False),
    "R-TCN": ("rtcn", {}, "none", False),
}
DIENS: dict[str, dict[str, Any]] = {"default DIEN": {}, "reference DIEN": REFERENCE}
AUGRU, EXTRACTOR = "AUGRU", "first GRU, at most"
METHOD = (
    "DIEN has two serial loops. The AUGRU runs for each candidate. Its cost is the time that is saved when "
    "the scan takes its place, and nothing else changes. The first GRU runs once for the user. It is charged "
    "with all of encode, the work that depends on the user alone; score is the rest. The default DIEN is "
    "what penchant train makes, with bilinear attention. The reference DIEN is the common tutorial's, with "
    "an attention network."
)


def run(fixtures: Fixtures) -> Section:
    lengths, _ = sweep.grid(fixtures)
    loops = _serial_loops(fixtures, max(lengths))
    points = []
    for steps in lengths:
        models = {}
        for name, (kind, settings, _, _) in CORNERS.items():
            # Only R-TCN's depth follows the longest history that it may read.
            longest = {"history_length": steps if kind == "rtcn" else max(lengths)}
            models[name] = _load(fixtures, kind, REFERENCE | settings | longest)
        points += sweep.sweep(fixtures, steps, models)
    shares = {loop: [(row["model"], row[f"{loop} %"]) for row in loops] for loop in (AUGRU, EXTRACTOR)}
    default, reference = loops
    return Section(
        "What being serial costs",
        [
            Table(f"DIEN's serial loops at {fixtures.reference}", loops, fixtures.longer_histories),
            Plot("corners-serial", "The share of a request in each serial loop", "", "%", shares, "bars"),
            _corners(points, fixtures),
            *sweep.plots(points, "corners", fixtures.reference),
            sweep.table(points),
        ],
        METHOD,
        f"With {fixtures.reference}, the serial loop for each candidate takes {default[f'{AUGRU} %']:.0f}% "
        f"of the default DIEN's {shown(default['total ms'])} ms, and {reference[f'{AUGRU} %']:.0f}% of the "
        f"reference DIEN's {shown(reference['total ms'])} ms. That is the time saved when the scan replaces "
        f"the AUGRU. The serial loop for the user takes at most {shown(default[f'{EXTRACTOR} %'], 2)}% and "
        f"{shown(reference[f'{EXTRACTOR} %'], 2)}%, which is all of encode.",
    )


def _load(fixtures: Fixtures, kind: str, settings: dict[str, Any]) -> sweep.Engines:
    bundle = fixtures.random_bundle(kind, kind, **dict(sorted(settings.items())))
    model = Model.load(bundle, device="cpu", threads=1)
    return {model.engine.name: model}


def _serial_loops(fixtures: Fixtures, longest: int) -> list[Row]:
    models = {
        name + suffix: _load(fixtures, "dien", settings | choice | {"history_length": longest})
        for name, settings in DIENS.items()
        for suffix, choice in (("", {}), (", scan", {"evolution": "scan"}))
    }
    found = {
        point.model: point for point in sweep.time_shape(models, fixtures.reference, fixtures.seconds(3))
    }
    rows: list[Row] = []
    for name in DIENS:
        whole, scan = found[name], found[f"{name}, scan"]
        rows.append(
            {"model": name, "total ms": whole.total_ms, "with the scan ms": scan.total_ms}
            | {f"{AUGRU} %": 100 * (1 - scan.total_ms / whole.total_ms), "encode ms": whole.encode_ms}
            | {f"{EXTRACTOR} %": 100 * whole.encode_ms / whole.total_ms}
        )
    return rows


def _corners(points: Sequence[sweep.Point], fixtures: Fixtures) -> Table:
    found = {point.model: point for point in points if point.shape == fixtures.reference}
    rows: list[Row] = [
        {
            "model": name,
            "serial loops": serial,
            "history per candidate": per_candidate,
            "encode ms": found[name].encode_ms,
            "score ms": found[name].score_ms,
            "total ms": found[name].total_ms,
            "% of DIEN": 100 * found[name].total_ms / found["DIEN"].total_ms,
        }
        for name, (_, _, serial, per_candidate) in CORNERS.items()
    ]
    note = (
        f"From here on DIEN is the reference DIEN, and all models are {REFERENCE['width']} wide and read the "
        "whole history. GRU is DIEN without attention. In the plots, DIN's line may hide the scan's."
    )
    return Table(f"Five models at {fixtures.reference}, on their default engines", rows, note)
