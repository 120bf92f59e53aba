"""Models over a grid of history lengths and candidate counts, with `encode` and `score` timed apart."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from penchant import Model
from penchant.reports.report import Plot, Row, Table
from penchant.reports.timing import check_agreement, interleave
from penchant.scoring.query import Answer, Query
from penchant_bench.fixtures import Fixtures
from penchant_bench.workloads import Shape, draw_requests

STEPS = (10, 30, 100, 300, 1000)
CANDIDATES = (1, 10, 100, 500, 2000)
REQUESTS = 32

Engines = dict[str, Model]  # one model on each engine that can run it, the default first


class Point(NamedTuple):
    model: str
    engine: str
    default: bool
    shape: Shape
    encode_ms: float
    score_ms: float
    total_ms: float


def on_each_engine(bundle: Path) -> Engines:
    models = [Model.load(bundle, device="cpu", threads=1)]
    if models[0].engine.name != "onnx":
        models.append(Model.load(bundle, engine="onnx", device="cpu", threads=1))
    return {model.engine.name: model for model in models}


def grid(fixtures: Fixtures) -> tuple[Sequence[int], Sequence[int]]:
    """History lengths and candidate counts. The reference shape is among them."""
    return fixtures.size(
        (STEPS, CANDIDATES), quick=((2, fixtures.reference.steps), (1, fixtures.reference.candidates))
    )


def sweep(fixtures: Fixtures, steps: int, models: Mapping[str, Engines]) -> list[Point]:
    """At one history length, for every candidate count."""
    shapes = (Shape(steps, count) for count in grid(fixtures)[1])
    return [point for shape in shapes for point in time_shape(models, shape, fixtures.seconds(0.5))]


def time_shape(models: Mapping[str, Engines], shape: Shape, seconds: float) -> list[Point]:
    contenders: dict[str, Callable[[int], Answer]] = {}
    labels: dict[str, tuple[str, str, bool]] = {}
    for name, engines in models.items():
        calls = {f"{name} on {engine}": _answering(model, shape) for engine, model in engines.items()}
        check_agreement({label: call(-1).scores for label, call in calls.items()})
        contenders |= calls
        labels |= {f"{name} on {engine}": (name, engine, not at) for at, engine in enumerate(engines)}
    points = []
    for label, timing in interleave(contenders, range(REQUESTS), seconds).items():
        encode = 1000 * median(answer.encode_seconds for answer in timing.results)
        score = 1000 * median(answer.score_seconds for answer in timing.results)
        points.append(Point(*labels[label], shape, encode, score, timing.milliseconds))
    return points


def _answering(model: Model, shape: Shape) -> Callable[[int], Answer]:
    requests = draw_requests(model.catalogue.vocabulary.ids, shape, REQUESTS)
    queries = [Query(request.user_id, request.candidates, request.history) for request in requests]
    return lambda number: model.answer(queries[number])


def table(points: Sequence[Point]) -> Table:
    rows: list[Row] = [
        {
            "model": point.model,
            "engine": point.engine,
            "history": point.shape.steps,
            "candidates": point.shape.candidates,
            "encode ms": point.encode_ms,
            "score ms": point.score_ms,
            "total ms": point.total_ms,
        }
        for point in points
    ]
    note = (
        "encode does the same work for any number of candidates. It seems to grow with them because the "
        "longer a request takes, the longer ago encode last ran, and the colder the CPU's caches are for it."
    )
    return Table("Every model and shape, on one core", rows, note, names=4)


def plots(points: Sequence[Point], prefix: str, around: Shape) -> list[Plot]:
    """Of the default engines, along the two lines of the grid that cross at `around`."""
    by_steps = [(p, p.shape.steps) for p in points if p.shape.candidates == around.candidates]
    by_count = [(p, p.shape.candidates) for p in points if p.shape.steps == around.steps]

    def plot(name: str, title: str, y_label: str, height: Callable[[Point], float], line: list) -> Plot:
        series: dict[str, list[tuple[float, float]]] = {}
        for point, x in line:
            if point.default:
                series.setdefault(point.model, []).append((x, height(point)))
        x_label = "history items" if line is by_steps else "candidates in a request"
        return Plot(f"{prefix}-{name}", title, x_label, y_label, series, log_x=True, log_y=True)

    scored = f"{around.candidates:,} candidates"
    return [
        plot("total", f"A whole request of {scored}", "ms", lambda point: point.total_ms, by_steps),
        plot("encode", "Encoding one user", "ms", lambda p: p.encode_ms, by_steps),
        plot(
            "per-candidate",
            f"The cost of reading the history per candidate: scoring {scored}",
            "ms",
            lambda point: point.score_ms,
            by_steps,
        ),
        plot(
            "batching",
            f"What batching candidates saves, with {around.steps:,} history items",
            "microseconds a candidate",
            lambda point: 1000 * point.total_ms / point.shape.candidates,
            by_count,
        ),
    ]
