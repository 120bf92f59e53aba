"""Penchant's engines beside the ONNX Runtime peers, through `Model.score`."""

from pathlib import Path

from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.table import shown
from penchant.reports.timing import check_agreement, pinned
from penchant.scoring.model import PROBE_TOLERANCE
from penchant_bench.gpu import tables
from penchant_bench.peers.graphs import hand_split, hand_split_in_int8, row_per_candidate
from penchant_bench.peers.scoring import Peer
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.runners import Contenders, in_process
from penchant_bench.speed.workloads import Shape, draw_requests, load, scoring
from penchant_train.models.random_weights import REFERENCE

HAND_SPLIT, ROW_PER_CANDIDATE = "hand-split", "row per candidate"
FAST, INT8 = "fused, fast", "hand-split, int8"
GRAPHS = {HAND_SPLIT: hand_split, INT8: hand_split_in_int8, ROW_PER_CANDIDATE: row_per_candidate}
WIDTHS = (18, 36, 64, 128)
CANDIDATES_BY_STEPS = {
    0: (1, 500),
    1: (1, 100),
    5: (3, 37),
    20: (10, 100, 10_000),
    100: (1, 500),
    1000: (100,),
}


def engines(fixtures: Fixtures) -> Section:
    ours, fast = _our_engines(fixtures.reference_bundle), load(fixtures.reference_bundle, precision="fast")
    rounded = {FAST: scoring(fast)} if fast.engine.precision == "fast" else {}
    rows: list[Row] = []
    for (workload, requests), seconds in zip(fixtures.workloads.items(), (8, 3), strict=True):
        contenders = rounded | ours | _peers(fixtures, REFERENCE["width"], len(requests[0].history), *GRAPHS)
        scores = {name: call(requests[0]) for name, call in contenders.items()}
        check_agreement({name: scores[name] for name in scores if name not in (FAST, INT8)})
        check_agreement({name: scores[name] for name in (HAND_SPLIT, *rounded)}, PROBE_TOLERANCE["fast"])
        timed = in_process(fixtures, contenders, requests, seconds, [HAND_SPLIT], workload=workload)
        errors = {name: abs(scores[name] - scores[HAND_SPLIT]).max() for name in scores}
        rows += [row | {"largest error": f"{errors[name]:.0e}"} for name, row in timed.items()]
    reference = {row["way"]: row for row in rows if row["workload"] == "reference"}
    bars = {"ms": [(name, row["ms"]) for name, row in reference.items()]}
    note = f"{fixtures.shapes} Errors are against hand-split, and small random weights understate them."
    return Section(
        "Engines",
        [
            Table("Model.score on one core, with the reference DIEN", rows, note, names=2),
            Plot("engines", f"One request of {fixtures.reference}", "", "milliseconds", bars, "bars"),
        ],
        "The fused and onnx engines are Penchant's. The peers run the same weights on ONNX Runtime: "
        "row per candidate is what model libraries export, and hand-split does the user's work once.",
        f"With the reference DIEN, the fused engine is {shown(reference['fused'][f'x {HAND_SPLIT}'])} times "
        "as fast as hand-split.",
    )


def shapes(fixtures: Fixtures) -> Section:
    counts_by_steps = fixtures.size(CANDIDATES_BY_STEPS, quick={0: (2,), 2: (1, 501)})
    rows: list[Row] = []
    for width in fixtures.size(WIDTHS, quick=(18,)):
        ours = _our_engines(fixtures.plain_bundle(width, max(counts_by_steps)))
        for steps, counts in counts_by_steps.items():
            contenders = ours | _peers(fixtures, width, steps, HAND_SPLIT)
            for count in counts:
                requests = draw_requests(fixtures.items, Shape(steps, count), 32)
                timed = in_process(fixtures, contenders, requests, 0.25, [HAND_SPLIT], same_scores=True)
                shape = {"width": width, "history": steps, "candidates": count}
                ratio = {"fused x hand-split": timed["fused"][f"x {HAND_SPLIT}"]}
                rows.append(shape | ratio | {f"{name} ms": row["ms"] for name, row in timed.items()})
    ratios = [row["fused x hand-split"] for row in rows]
    note = "The width is that of the items and of both GRUs."
    return Section(
        "Other shapes",
        [Table("Model.score on one core, with a plain DIEN", rows, note, names=3)],
        conclusion=f"The fused engine is at least as fast as hand-split at {sum(x >= 1 for x in ratios)} of "
        f"{len(rows)} shapes. At its worst it is {shown(min(ratios), 2)} times as fast.",
    )


def gpu(fixtures: Fixtures) -> Section:
    sizes = fixtures.size(tables.Sizes(fixtures.seconds(tables.Sizes().seconds)), tables.TINY)
    with pinned(fixtures.cores):  # one core could not keep a GPU busy
        found = list(tables.measure(sizes))
    from numba import cuda

    return Section("On the GPU", found, f"The card: {cuda.get_current_device().name}.")


def _our_engines(bundle: Path) -> Contenders:
    return {engine: scoring(load(bundle, engine=engine)) for engine in tables.ENGINES}


def _peers(fixtures: Fixtures, width: int, steps: int, *names: str) -> Contenders:
    graphs = {name: GRAPHS[name](fixtures.plain(width), steps) for name in names}
    return {name: scoring(Peer(graph, fixtures.items, fixtures.users)) for name, graph in graphs.items()}
