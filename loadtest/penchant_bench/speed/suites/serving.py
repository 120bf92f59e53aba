"""Models behind `/v1/score` with Redis: beside plain FastAPI, and beside each other."""

from collections.abc import Mapping
from typing import Any

from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.timing import check_agreement
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.rates import asking, first_reply
from penchant_bench.speed.runners import in_process, over_http
from penchant_bench.speed.workloads import load, scoring
from penchant_train.models.kinds import KINDS

OURS, PEER, NO_MODEL = "Penchant, reference DIEN", "peer", "peer, no model"
DEFAULTS: dict[str, dict[str, Any]] = {
    "Penchant, default DIEN": {"name": "dien"},
    "Penchant, scan": {"name": "scan", "evolution": "scan"},
    "Penchant, scan with signals": {"name": "signals", "evolution": "scan", "signals": True},
    "Penchant, default R-TCN": {"name": "rtcn", "kind": "rtcn"},
}
RECIPES = "The default recipes are set to read the whole history. Signals are off unless they are named."


def http(fixtures: Fixtures) -> Section:
    rows: list[Row] = []
    bars, bundles = {}, [fixtures.bundle(**choices) for choices in DEFAULTS.values()]
    with (
        fixtures.serve(fixtures.reference_bundle, *bundles) as ours,
        fixtures.serve_peer(with_model=True) as peer,
        fixtures.serve_peer(with_model=False) as bare,
    ):
        for workload, requests in fixtures.workloads.items():
            targets = {
                OURS: asking(ours, requests, model="reference"),
                PEER: asking(peer, requests),
                NO_MODEL: asking(bare, requests),
                **{label: asking(ours, requests, model=each["name"]) for label, each in DEFAULTS.items()},
            }
            check_agreement({name: first_reply(targets[name])["scores"] for name in (OURS, PEER)})
            rates = over_http(fixtures, targets, 2.5, [PEER], workload=workload)
            bars[workload] = [(name, row["requests/s"]) for name, row in rates.items()]
            rows += rates.values()
    title = "/v1/score with Redis"
    return Section(
        "Over HTTP",
        [
            Table(title, rows, f"{fixtures.shapes} {fixtures.placement}", names=2),
            Plot("http", title, "", "requests a second, log scale", bars, "bars", log_y=True),
        ],
        "The peer is plain FastAPI, redis-py and the reference DIEN hand-split on ONNX Runtime, with no "
        f"metrics, limits or checks. Penchant has all of those on. {RECIPES}",
    )


def kinds(fixtures: Fixtures) -> Section:
    return _side_by_side(fixtures, "Every kind of model", {kind: {"kind": kind} for kind in KINDS})


def signals(fixtures: Fixtures) -> Section:
    items = fixtures.size(1_000_000, quick=500)
    variants = {name: {"items": items, "signals": name == "signals"} for name in ("dien", "signals")}
    return _side_by_side(fixtures, f"Live signals, with {items:,} items", variants)


def _side_by_side(fixtures: Fixtures, title: str, variants: Mapping[str, Mapping[str, Any]]) -> Section:
    bundles = {name: fixtures.bundle(name=name, **choices) for name, choices in variants.items()}
    contenders = {name: scoring(load(bundle)) for name, bundle in bundles.items()}
    rows: list[Row] = []
    with fixtures.serve(*bundles.values()) as server:
        for workload, requests in fixtures.workloads.items():
            timed = in_process(fixtures, contenders, requests, 1.5)
            targets = {name: asking(server, requests, model=name) for name in bundles}
            rates = over_http(fixtures, targets, 0.75, ["dien"], workload=workload)
            rows += [row | {"Model.score ms": timed[name]["ms"]} for name, row in rates.items()]
    note = f"{fixtures.shapes} {fixtures.placement}"
    return Section(title, [Table("Over HTTP with Redis, and in the process", rows, note, names=2)], RECIPES)
