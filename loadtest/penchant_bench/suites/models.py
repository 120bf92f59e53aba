"""The sweep over the user's own bundles."""

from pathlib import Path

from penchant.bundle import model_names
from penchant_bench import sweep
from penchant_bench.lab import Lab
from penchant_train.report import Section


def load(folder: Path) -> dict[str, sweep.Engines]:
    """`folder` is MODELS, MODELS/name or MODELS/name/version."""
    loaded = map(sweep.on_each_engine, [folder / name for name in model_names(folder)] or [folder])
    return {engines["onnx"].name: engines for engines in loaded}


def run(lab: Lab) -> Section:
    assert lab.own_models
    models = load(lab.own_models)
    longest = {name: engines["onnx"].rule.length for name, engines in models.items()}
    points = []
    for steps in sorted({*sweep.grid(lab)[0], *longest.values()}):
        if able := {name: engines for name, engines in models.items() if steps <= longest[name]}:
            points += sweep.sweep(lab, steps, able)
    shared = lab.reference._replace(steps=min(lab.reference.steps, *longest.values()))
    return Section(
        "Your models",
        [*sweep.plots(points, "models", shared), sweep.table(points)],
        "Each is timed up to the longest history that it reads, on items drawn from its own catalogue.",
    )
