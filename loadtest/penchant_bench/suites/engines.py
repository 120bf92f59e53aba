"""`Model.score` on the reference and small workloads, beside the two ONNX Runtime peers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from penchant import Model
from penchant.reporting.report import Plot, Row, Section, Table
from penchant.reporting.timing import interleave
from penchant_bench.fixtures import Fixtures, scoring
from penchant_bench.peers.graphs import hand_split, row_per_candidate
from penchant_bench.peers.scoring import Peer
from penchant_bench.workloads import Request
from penchant_train.models.random_weights import REFERENCE

ENGINES = ("fused", "onnx")
HAND_SPLIT, ROW_PER_CANDIDATE = "hand-split", "row per candidate"
GRAPHS = {HAND_SPLIT: hand_split, ROW_PER_CANDIDATE: row_per_candidate}

Contenders = dict[str, Callable[[Request], Any]]


def our_engines(bundle: Path) -> Contenders:
    return {engine: scoring(Model.load(bundle, engine=engine, device="cpu", threads=1)) for engine in ENGINES}


def peers(fixtures: Fixtures, width: int, steps: int, *names: str) -> Contenders:
    return {
        name: scoring(Peer(GRAPHS[name](fixtures.plain(width), steps), fixtures.items, fixtures.users))
        for name in names
    }


def run(fixtures: Fixtures) -> Section:
    ours = our_engines(fixtures.reference_bundle)
    rows: list[Row] = []
    times = {}
    for (workload, requests), seconds in zip(fixtures.workloads.items(), (6, 2), strict=True):
        theirs = peers(fixtures, REFERENCE["width"], len(requests[0].history), *GRAPHS)
        timings = interleave(ours | theirs, requests, fixtures.seconds(seconds), same_scores=True)
        times[workload] = ms = {name: timing.milliseconds for name, timing in timings.items()}
        rows += [
            {"workload": workload, "contender": name, "ms": ms[name]}
            | {f"x {peer}": ms[peer] / ms[name] for peer in theirs}
            | {"calls": len(timing.seconds)}
            for name, timing in timings.items()
        ]
    note = f"Reference: {fixtures.reference}. Small: {fixtures.small}. x is how many times as fast."
    bars = {"reference": list(times["reference"].items())}
    return Section(
        "Engines",
        [
            Table("Model.score on one core, with the reference DIEN", rows, note),
            Plot("engines", f"One request of {fixtures.reference}", "", "milliseconds", bars, kind="bars"),
        ],
        "The fused and onnx engines are Penchant's. The peers run the same weights on ONNX Runtime: "
        "row per candidate is what model libraries export, and hand-split does the user's work once.",
    )
