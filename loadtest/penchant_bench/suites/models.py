"""The sweep over the user's own bundles."""

from pathlib import Path

from penchant.bundles.repository import model_names
from penchant.reports.report import Section
from penchant_bench import sweep
from penchant_bench.fixtures import Fixtures


def load(folder: Path) -> dict[str, sweep.Engines]:
    """`folder` is MODELS, MODELS/name or MODELS/name/version."""
    loaded = map(sweep.on_each_engine, [folder / name for name in model_names(folder)] or [folder])
    return {engines["onnx"].name: engines for engines in loaded}


def run(fixtures: Fixtures) -> Section:
    assert fixtures.own_models
    models = load(fixtures.own_models)
    longest = {name: engines["onnx"].rule.length for name, engines in models.items()}
    points = []
    for steps in sorted({*sweep.grid(fixtures)[0], *longest.values()}):
        if able := {name: engines for name, engines in models.items() if steps <= longest[name]}:
            points += sweep.sweep(fixtures, steps, able)
    shared = fixtures.reference._replace(steps=min(fixtures.reference.steps, *longest.values()))
    return Section(
        "Your models",
        [*sweep.plots(points, "models", shared), sweep.table(points)],
        "Each is timed up to the longest history that it reads, on items drawn from its own catalogue.",
    )
