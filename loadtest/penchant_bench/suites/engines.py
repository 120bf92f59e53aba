"""`Model.score` on the reference and small workloads, beside the two ONNX Runtime peers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from penchant import Model
from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.table import shown
from penchant.reports.timing import check_agreement, interleave
from penchant.scoring.model import PROBE_TOLERANCE
from penchant_bench.fixtures import Fixtures, scoring
from penchant_bench.peers.graphs import hand_split, in_int8, row_per_candidate
from penchant_bench.peers.scoring import Peer
from penchant_bench.workloads import Request
from penchant_train.models.random_weights import REFERENCE

ENGINES = ("fused", "onnx")
HAND_SPLIT, ROW_PER_CANDIDATE = "hand-split", "row per candidate"
FAST, INT8 = "fused, fast", "hand-split, int8"
GRAPHS: dict[str, Callable[[Any, int], bytes]] = {
    HAND_SPLIT: hand_split,
    INT8: lambda plain, steps: in_int8(hand_split(plain, steps)),
    ROW_PER_CANDIDATE: row_per_candidate,
}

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
    fast = Model.load(fixtures.reference_bundle, device="cpu", threads=1, precision="fast")
    rounded = {FAST: scoring(fast)} if fast.engine.precision == "fast" else {}
    rows: list[Row] = []
    times = {}
    for (workload, requests), seconds in zip(fixtures.workloads.items(), (8, 3), strict=True):
        theirs = peers(fixtures, REFERENCE["width"], len(requests[0].history), *GRAPHS)
        contenders = rounded | ours | theirs
        scores = {name: call(requests[0]) for name, call in contenders.items()}
        check_agreement({name: scores[name] for name in scores if name not in (FAST, INT8)})
        check_agreement({name: scores[name] for name in (HAND_SPLIT, *rounded)}, PROBE_TOLERANCE["fast"])
        timings = interleave(contenders, requests, fixtures.seconds(seconds))
        times[workload] = ms = {name: timing.milliseconds for name, timing in timings.items()}
        rows += [
            {"workload": workload, "contender": name, "ms": ms[name]}
            | {f"x {peer}": ms[peer] / ms[name] for peer in (HAND_SPLIT, ROW_PER_CANDIDATE)}
            | {
                "largest error": f"{abs(scores[name] - scores[HAND_SPLIT]).max():.0e}",
                "calls": len(timing.seconds),
            }
            for name, timing in timings.items()
        ]
    note = (
        f"Reference: {fixtures.reference}. Small: {fixtures.small}. x is how many times as fast. "
        "Errors are against hand-split in one request, and these small random weights understate them."
    )
    ms = times["reference"]
    exact = ms[HAND_SPLIT] / ms["fused"]
    conclusion = f"With the reference DIEN, the fused engine is {shown(exact)} times as fast as hand-split"
    if rounded:
        conclusion += f", and {shown(ms[HAND_SPLIT] / ms[FAST])} times at the fast precision"
    return Section(
        "Engines",
        [
            Table("Model.score on one core, with the reference DIEN", rows, note, names=2),
            Plot(
                "engines",
                f"One request of {fixtures.reference}",
                "",
                "milliseconds",
                {"ms": list(ms.items())},
                "bars",
            ),
        ],
        "The fused and onnx engines are Penchant's. The peers run the same weights on ONNX Runtime: "
        "row per candidate is what model libraries export, and hand-split does the user's work once.",
        f"{conclusion}.",
    )
