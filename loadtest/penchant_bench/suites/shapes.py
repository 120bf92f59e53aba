"""`Model.score` at widths, history lengths and candidate counts that no kernel was tuned for."""

from penchant.reports.report import Row, Section, Table
from penchant.reports.table import shown
from penchant.reports.timing import interleave
from penchant_bench.fixtures import Fixtures
from penchant_bench.suites.engines import HAND_SPLIT, ROW_PER_CANDIDATE, our_engines, peers
from penchant_bench.workloads import Shape, draw_requests

WIDTHS = (18, 36, 64, 128)
CANDIDATES_BY_STEPS = {
    0: (1, 500),
    1: (1, 100),
    5: (3, 37),
    20: (1, 10, 100, 10_000),
    100: (1, 100, 500),
    1000: (10, 100),
}
# Beyond these, tracing and running the row-per-candidate graph would take most of the suite's time.
LONGEST_TRACED, MOST_ROWS = 20, 1000


def run(fixtures: Fixtures) -> Section:
    shapes = fixtures.size(CANDIDATES_BY_STEPS, quick={0: (2,), 2: (1, 501)})
    rows: list[Row] = []
    for width in fixtures.size(WIDTHS, quick=(18,)):
        ours = our_engines(fixtures.plain_bundle(width, max(shapes)))
        for steps, counts in shapes.items():
            traced = [ROW_PER_CANDIDATE] if 0 < steps <= LONGEST_TRACED else []
            theirs = peers(fixtures, width, steps, HAND_SPLIT, *traced)
            for count in counts:
                requests = draw_requests(fixtures.items, Shape(steps, count), 32)
                able = theirs if count <= MOST_ROWS else {HAND_SPLIT: theirs[HAND_SPLIT]}
                timings = interleave(ours | able, requests, fixtures.seconds(0.25), same_scores=True)
                ms = {name: timing.milliseconds for name, timing in timings.items()}
                rows.append(
                    {"width": width, "history": steps, "candidates": count}
                    | {f"{name} ms": ms.get(name) for name in [*ours, HAND_SPLIT, ROW_PER_CANDIDATE]}
                    | {f"fused x {name}": ms[name] / ms["fused"] for name in (HAND_SPLIT, "onnx")}
                )
    note = "The width is that of the items and of both GRUs. x is how many times as fast."
    ahead = sum(row[f"fused x {HAND_SPLIT}"] >= 1 for row in rows)
    worst = min(rows, key=lambda row: row[f"fused x {HAND_SPLIT}"])
    return Section(
        "Other shapes",
        [Table("Model.score on one core, with a plain DIEN", rows, note, names=3)],
        conclusion=f"The fused engine is at least as fast as hand-split at {ahead} of {len(rows)} shapes. "
        f"Its worst is {shown(worst[f'fused x {HAND_SPLIT}'], 2)} times as fast, at width {worst['width']}, "
        f"history {worst['history']:,} and candidates {worst['candidates']:,}.",
    )
