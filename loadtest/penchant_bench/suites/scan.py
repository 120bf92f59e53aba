"""The default DIEN with the scan, against the same with the AUGRU, through `Model.score`."""

from collections.abc import Callable

from penchant import Model
from penchant.reporting.report import Row, Section, Table
from penchant.reporting.table import shown
from penchant.reporting.timing import interleave
from penchant_bench.fixtures import Fixtures, scoring
from penchant_bench.workloads import Shape, draw_requests

REQUESTS = 64


def run(fixtures: Fixtures) -> Section:
    usual = fixtures.reference
    long = usual._replace(steps=10 * usual.steps)
    shapes, evolutions = (fixtures.small, usual, long), ("augru", "scan")

    def contender(model: Model, shape: Shape) -> Callable[[int], object]:
        score, requests = scoring(model), draw_requests(fixtures.items, shape, REQUESTS)
        return lambda number: score(requests[number])

    contenders: dict[str, Callable[[int], object]] = {}
    for evolution in evolutions:
        bundle = fixtures.random_bundle(evolution, "dien", evolution=evolution, history_length=long.steps)
        model = Model.load(bundle, device="cpu", threads=1)
        contenders |= {f"{evolution}, {shape}": contender(model, shape) for shape in shapes}
    timings = interleave(contenders, range(REQUESTS), fixtures.seconds(4))
    augru, scan = (
        {shape: timings[f"{name}, {shape}"].milliseconds for shape in shapes} for name in evolutions
    )
    rows: list[Row] = [
        {"history": shape.steps, "candidates": shape.candidates}
        | {"AUGRU ms": augru[shape], "scan ms": scan[shape], "times as fast": augru[shape] / scan[shape]}
        for shape in shapes
    ]
    return Section(
        "The scan",
        [Table("Model.score on one core, with the default DIEN", rows, names=2)],
        "The default recipe is set to read each whole history.",
        f"With {usual}, the scan is {shown(augru[usual] / scan[usual], 2)} times as fast as the AUGRU. "
        f"It reads {long.steps:,} items in {shown(scan[long])} ms, and the AUGRU {usual.steps:,} in "
        f"{shown(augru[usual])} ms.",
    )
