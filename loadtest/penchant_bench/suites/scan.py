"""The default DIEN with the scan, against the same with the AUGRU, through `Model.score`."""

from collections.abc import Callable

from penchant import Model
from penchant.reports.report import Row, Section, Table
from penchant.reports.table import shown
from penchant.reports.timing import interleave
from penchant_bench.fixtures import Fixtures, scoring
from penchant_bench.workloads import Shape, draw_requests

REQUESTS = 64


def run(fixtures: Fixtures) -> Section:
    usual = fixtures.reference
    long = usual._replace(steps=10 * usual.steps)
    cases = [(shape, False) for shape in (fixtures.small, usual, long)] + [(usual, True)]
    evolutions = "augru", "scan"

    def contender(evolution: str, shape: Shape, signals: bool) -> Callable[[int], object]:
        choices = {"evolution": evolution, "history_length": long.steps, "signals": signals}
        model = Model.load(fixtures.random_bundle(evolution, "dien", **choices), device="cpu", threads=1)
        score, requests = scoring(model), draw_requests(fixtures.items, shape, REQUESTS)
        return lambda number: score(requests[number])

    contenders = {str((name, case)): contender(name, *case) for name in evolutions for case in cases}
    timings = interleave(contenders, range(REQUESTS), fixtures.seconds(4))
    augru, scan = ([timings[str((name, case))].milliseconds for case in cases] for name in evolutions)
    rows: list[Row] = [
        {"history": shape.steps, "candidates": shape.candidates, "signals": signals}
        | {"AUGRU ms": slow, "scan ms": quick, "times as fast": slow / quick}
        for (shape, signals), slow, quick in zip(cases, augru, scan, strict=True)
    ]
    _, plain, longer, with_signals = rows
    return Section(
        "The scan",
        [Table("Model.score on one core, with the default DIEN", rows, names=3)],
        "The default recipe is set to read each whole history. The signals' item counters are empty here.",
        f"With {usual}, the scan is {shown(plain['times as fast'], 2)} times as fast as the AUGRU, and "
        f"{shown(with_signals['times as fast'], 2)} times with signals. It reads {long.steps:,} items in "
        f"{shown(longer['scan ms'])} ms, and the AUGRU {usual.steps:,} in {shown(plain['AUGRU ms'])} ms.",
    )
