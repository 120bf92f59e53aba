"""Models over a grid of history lengths and candidate counts, with `encode` and `score` timed apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median

from penchant import Model
from penchant.bundles.repository import model_names
from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.table import shown
from penchant.scoring.query import Answer, Query
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.runners import in_process
from penchant_bench.speed.workloads import SERIAL_AND_PARALLEL, Shape, draw_requests, load
from penchant_train.models.random_weights import REFERENCE

STEPS, CANDIDATES, REQUESTS = (10, 30, 100, 300, 1000), (1, 10, 100, 500, 2000), 32
DEFAULT_DIENS = {"default DIEN": {}, "default DIEN, scan": {"evolution": "scan"}}
METHOD = (
    "DIEN has two serial loops. The AUGRU runs for each candidate, and its cost is the time that is saved "
    "when the scan takes its place. The first GRU runs once for the user, and is charged with all of encode, "
    "the work that depends on the user alone. DIN has no loop, GRU is DIEN without attention, and R-TCN has "
    "convolutions in place of both loops. These have the reference model's widths and attention. The default "
    "DIEN is what penchant train makes, with bilinear attention. Every model reads the whole history."
)


def corners(fixtures: Fixtures) -> Section:
    variants = {name: REFERENCE | choices for name, choices in SERIAL_AND_PARALLEL.items()} | DEFAULT_DIENS
    rows: list[Row] = []
    for steps in _history_lengths(fixtures):
        settings = {name: choices | {"history_length": steps} for name, choices in variants.items()}
        rows += _sweep(fixtures, steps, {name: load(fixtures.bundle(**settings[name])) for name in settings})
    at = {row["way"]: row for row in rows if (row["history"], row["candidates"]) == fixtures.reference}
    loops: list[Row] = [
        {
            "model": name,
            "ms": at[name]["ms"],
            "AUGRU %": 100 - 100 * at[f"{name}, scan"]["ms"] / at[name]["ms"],
        }
        | {"first GRU %, at most": 100 * at[name]["encode ms"] / at[name]["ms"]}
        for name in ("default DIEN", "DIEN")
    ]
    plotted = [row for row in rows if row["way"] in SERIAL_AND_PARALLEL]
    return Section(
        "What being serial costs",
        [
            Table(f"DIEN's serial loops at {fixtures.reference}", loops),
            *_plots(plotted, "corners", fixtures.reference),
            _table(rows),
        ],
        METHOD,
        f"With {fixtures.reference}, the serial loop for each candidate takes {loops[0]['AUGRU %']:.0f}% of "
        f"the default DIEN's {shown(loops[0]['ms'])} ms, and {loops[1]['AUGRU %']:.0f}% of the reference "
        f"DIEN's {shown(loops[1]['ms'])} ms. R-TCN, with no serial loop and one reading of the history, "
        f"takes {shown(at['R-TCN']['ms'])} ms.",
    )


def scan(fixtures: Fixtures) -> Section:
    usual, long = fixtures.reference, fixtures.reference._replace(steps=10 * fixtures.reference.steps)
    rows: list[Row] = []
    for shape, signals in (fixtures.small, False), (usual, False), (usual, True), (long, False):
        contenders = {
            way: _answering(
                load(fixtures.bundle(evolution=way, history_length=long.steps, signals=signals)), shape
            )
            for way in ("augru", "scan")
        }
        labels: Row = {"history": shape.steps, "candidates": shape.candidates, "signals": signals}
        rows += in_process(fixtures, contenders, range(REQUESTS), 1, ["augru"], **labels).values()
    return Section(
        "The scan",
        [Table("Model.score on one core, with the default DIEN", rows, names=4)],
        "The default recipe is set to read each whole history. The signals' item counters are empty here.",
        f"With {usual}, the scan is {shown(rows[3]['x augru'], 2)} times as fast as the AUGRU.",
    )


def models(fixtures: Fixtures) -> Section:
    """The user's own: --models names MODELS, MODELS/name or MODELS/name/version."""
    folder = fixtures.given.models
    assert folder
    bundles = [folder / name for name in model_names(folder)] or [folder]
    loaded = [load(bundle, engine=engine) for bundle in bundles for engine in ("auto", "onnx")]
    named = {f"{model.name} on {model.engine.name}": model for model in loaded}
    longest = {model.rule.length for model in loaded}
    rows: list[Row] = []
    for steps in sorted({*_history_lengths(fixtures), *longest}):
        if able := {name: model for name, model in named.items() if steps <= model.rule.length}:
            rows += _sweep(fixtures, steps, able)
    shared = fixtures.reference._replace(steps=min(fixtures.reference.steps, *longest))
    method = "Each is timed up to the longest history that it reads, on items drawn from its own catalogue."
    return Section("Your models", [*_plots(rows, "models", shared), _table(rows)], method)


def _history_lengths(fixtures: Fixtures) -> Sequence[int]:
    return fixtures.size(STEPS, quick=(2, fixtures.reference.steps))


def _sweep(fixtures: Fixtures, steps: int, named: Mapping[str, Model]) -> Iterator[Row]:
    for count in fixtures.size(CANDIDATES, quick=(1, fixtures.reference.candidates)):
        contenders = {name: _answering(model, Shape(steps, count)) for name, model in named.items()}
        seconds = 3 if (steps, count) == fixtures.reference else 0.5
        yield from in_process(
            fixtures, contenders, range(REQUESTS), seconds, describe=_stages, history=steps, candidates=count
        ).values()


def _answering(model: Model, shape: Shape) -> Callable[[int], Answer]:
    requests = draw_requests(model.catalogue.vocabulary.ids, shape, REQUESTS)
    queries = [Query(request.user_id, request.candidates, request.history) for request in requests]
    return lambda number: model.answer(queries[number])


def _stages(answers: Sequence[Answer]) -> Row:
    return {
        "encode ms": 1000 * median(answer.encode_seconds for answer in answers),
        "score ms": 1000 * median(answer.score_seconds for answer in answers),
    }


def _table(rows: Sequence[Row]) -> Table:
    note = "encode seems to grow with the candidates, because a longer request leaves the caches colder."
    return Table("Every model and shape, on one core", rows, note, names=3)


def _plots(rows: Sequence[Row], prefix: str, around: Shape) -> Iterator[Plot]:
    """Along the two lines of the grid that cross at `around`."""
    by_history = [row for row in rows if row["candidates"] == around.candidates]
    by_count = [
        row | {"ms a candidate": row["ms"] / row["candidates"]}
        for row in rows
        if row["history"] == around.steps
    ]
    for name, title, x, y, line in (
        ("total", f"A whole request of {around.candidates:,} candidates", "history", "ms", by_history),
        ("encode", "Encoding one user", "history", "encode ms", by_history),
        ("per-candidate", f"Scoring {around.candidates:,} candidates", "history", "score ms", by_history),
        (
            "batching",
            f"Batching, with {around.steps:,} history items",
            "candidates",
            "ms a candidate",
            by_count,
        ),
    ):
        series: dict[str, list[tuple[float, float]]] = {}
        for row in line:
            series.setdefault(row["way"], []).append((row[x], row[y]))
        yield Plot(f"{prefix}-{name}", title, x, y, series, log_x=True, log_y=True)
