"""Every kind of model with its default recipe, through `Model.score` and over HTTP."""

from penchant import Model
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import check_agreement, interleave
from penchant_bench.fixtures import Fixtures, scoring
from penchant_bench.rates import asking, compare_rates, first_reply
from penchant_train.models.kinds import KINDS


def run(fixtures: Fixtures) -> Section:
    bundles = {kind: fixtures.default_bundle(kind) for kind in KINDS}
    models = {kind: Model.load(bundle, device="cpu", threads=1) for kind, bundle in bundles.items()}
    contenders = {kind: scoring(model) for kind, model in models.items()}
    rows: list[Row] = []
    with fixtures.serve(*bundles.values()) as server:
        for workload, requests in fixtures.workloads.items():
            timings = interleave(contenders, requests, fixtures.seconds(1.5))
            targets = {kind: asking(server, requests, model=kind) for kind in models}
            for kind, target in targets.items():
                check_agreement({kind: timings[kind].results[0], "HTTP": first_reply(target)["scores"]})
            with fixtures.as_client():
                rates = compare_rates(targets, fixtures.seconds(0.75))
            rows += [
                {"workload": workload, "kind": kind, "engine": model.engine.name}
                | {"Model.score ms": timings[kind].milliseconds}
                | rates[kind].cells()
                for kind, model in models.items()
            ]
    note = f"Reference: {fixtures.reference}. Small: {fixtures.small}. {fixtures.placement}"
    title = "Default recipes: in the process, and over HTTP with Redis"
    return Section("Every kind of model", [Table(title, rows, note, names=2)], fixtures.longer_histories)
