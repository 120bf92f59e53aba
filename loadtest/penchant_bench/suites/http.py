"""`/v1/score` with Redis, beside plain FastAPI with hand-split ONNX Runtime, and with no model at all."""

from typing import Any

from redis import Redis

from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.timing import check_agreement
from penchant_bench.fixtures import Fixtures
from penchant_bench.generator import Target
from penchant_bench.rates import CONNECTIONS, asking, capacity, compare_rates, first_reply

OURS, PEER, NO_MODEL = "Penchant, reference DIEN", "peer, reference DIEN", "peer, no model"
DEFAULTS: dict[str, dict[str, Any]] = {
    "Penchant, default DIEN": {"kind": "dien", "name": "dien"},
    "Penchant, scan": {"kind": "dien", "name": "scan", "evolution": "scan"},
    "Penchant, scan with signals": {"kind": "dien", "name": "signals", "evolution": "scan", "signals": True},
    "Penchant, default R-TCN": {"kind": "rtcn", "name": "rtcn"},
}


def run(fixtures: Fixtures) -> Section:
    rows: list[Row] = []
    reads: list[Row] = []
    bars, bundles = {}, [fixtures.default_bundle(**choices) for choices in DEFAULTS.values()]
    with (
        fixtures.as_client(),
        fixtures.serve(fixtures.reference_bundle, *bundles) as ours,
        fixtures.serve_peer(with_model=True) as peer,
        fixtures.serve_peer(with_model=False) as bare,
        Redis.from_url(fixtures.redis) as redis,
    ):
        for workload, requests in fixtures.workloads.items():
            targets = {
                OURS: asking(ours, requests, model="reference"),
                PEER: asking(peer, requests),
                NO_MODEL: asking(bare, requests),
                **{label: asking(ours, requests, model=each["name"]) for label, each in DEFAULTS.items()},
            }
            check_agreement({name: first_reply(targets[name])["scores"] for name in (OURS, PEER)})
            rates = compare_rates(targets, fixtures.seconds(2.5))
            bars[workload] = [(name, rate.per_second) for name, rate in rates.items()]
            rows += [
                {"workload": workload, "server": name}
                | rate.cells()
                | {"x peer": rate.per_second / rates[PEER].per_second}
                | {"x no model": rate.per_second / rates[NO_MODEL].per_second}
                for name, rate in rates.items()
            ]
            cost = _redis_seconds(redis, asking(ours, requests, model="rtcn"), fixtures.seconds(1))
            reads.append({"history items": len(requests[0].history), "microseconds": 1e6 * cost})
    note = f"Reference: {fixtures.reference}. Small: {fixtures.small}. {fixtures.placement}"
    return Section(
        "Over HTTP",
        [
            Table(f"/v1/score with Redis, over {CONNECTIONS} connections", rows, note, names=2),
            Plot(
                "http", "/v1/score with Redis", "", "requests a second, log scale", bars, "bars", log_y=True
            ),
            Table("Redis's own CPU time for each of Penchant's reads", reads),
        ],
        "The peer is plain FastAPI, redis-py and hand-split ONNX Runtime, with no metrics, limits or checks. "
        f"Penchant has all of those on. {fixtures.longer_histories} The scan is the default DIEN's, and "
        "signals are off unless they are named.",
    )


def _redis_seconds(redis: Any, target: Target, seconds: float) -> float:
    before = redis.info()
    capacity(target, seconds)
    after = redis.info()
    system, user, commands = (
        after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user", "total_commands_processed")
    )
    return (system + user) / commands
