"""Four models that pull DIEN's two costs apart: being serial, and reading the history per candidate."""

from typing import Any

from penchant.reporting.report import Row, Section, Table
from penchant_bench import sweep
from penchant_bench.fixtures import Fixtures
from penchant_train.models.random_weights import REFERENCE

# Name: kind, further settings, whether it is serial, and whether it reads the history per candidate.
CORNERS: dict[str, tuple[str, dict[str, Any], bool, bool]] = {
    "DIEN": ("dien", {}, True, True),
    "DIN": ("din", {}, False, True),
    "GRU": ("dien", {"evolution": "gru"}, True, False),
    "R-TCN": ("rtcn", {}, False, False),
}


def run(fixtures: Fixtures) -> Section:
    lengths, _ = sweep.grid(fixtures)
    points = []
    for steps in lengths:
        models = {}
        for name, (kind, settings, _, _) in CORNERS.items():
            # Only R-TCN's depth follows the longest history that it may read.
            longest = {"history_length": steps if kind == "rtcn" else max(lengths)}
            models[name] = sweep.on_each_engine(
                fixtures.random_bundle(name, kind, **REFERENCE | settings | longest)
            )
        points += sweep.sweep(fixtures, steps, models)

    at_reference = {
        point.model: point for point in points if point.default and point.shape == fixtures.reference
    }
    rows: list[Row] = [
        {
            "model": name,
            "serial": serial,
            "history per candidate": per_candidate,
            "encode ms": at_reference[name].encode_ms,
            "score ms": at_reference[name].score_ms,
            "total ms": at_reference[name].total_ms,
            "% of DIEN": 100 * at_reference[name].total_ms / at_reference["DIEN"].total_ms,
        }
        for name, (_, _, serial, per_candidate) in CORNERS.items()
    ]
    note = f"All read the whole history, at width {REFERENCE['width']}. GRU is DIEN without attention."
    return Section(
        "Serial against parallel",
        [
            Table(f"The four corners at {fixtures.reference}, on their default engines", rows, note),
            *sweep.plots(points, "corners", fixtures.reference),
            sweep.table(points),
        ],
        "encode is all that depends on the user alone. score is all that depends on a candidate.",
    )
