"""`/v1/score` with Redis, beside plain FastAPI with hand-split ONNX Runtime, and with no model at all."""

from typing import Any

from redis import Redis

from penchant_bench.generator import Target
from penchant_bench.lab import Lab
from penchant_bench.rates import CONNECTIONS, asking, capacity, compare_rates, first_reply
from penchant_train.report import Plot, Row, Section, Table
from penchant_train.timing import check_agreement

OURS, PEER, NO_MODEL = "Penchant, reference DIEN", "peer, reference DIEN", "peer, no model"
DEFAULTS = {"Penchant, default DIEN": "dien", "Penchant, default R-TCN": "rtcn"}


def run(lab: Lab) -> Section:
    rows: list[Row] = []
    reads: list[Row] = []
    bars = {}
    with (
        lab.as_client(),
        lab.serve(lab.reference_bundle, *map(lab.default_bundle, DEFAULTS.values())) as ours,
        lab.serve_peer(with_model=True) as peer,
        lab.serve_peer(with_model=False) as bare,
        Redis.from_url(lab.redis) as redis,
    ):
        for workload, requests in lab.workloads.items():
            targets = {
                OURS: asking(ours, requests, model="reference"),
                PEER: asking(peer, requests),
                NO_MODEL: asking(bare, requests),
                **{label: asking(ours, requests, model=kind) for label, kind in DEFAULTS.items()},
            }
            check_agreement({name: first_reply(targets[name])["scores"] for name in (OURS, PEER)})
            rates = compare_rates(targets, lab.seconds(2.5))
            bars[workload] = [(name, rate.per_second) for name, rate in rates.items()]
            rows += [
                {"workload": workload, "server": name}
                | rate.cells()
                | {"x peer": rate.per_second / rates[PEER].per_second}
                | {"x no model": rate.per_second / rates[NO_MODEL].per_second}
                for name, rate in rates.items()
            ]
            cost = _redis_seconds(redis, asking(ours, requests, model="rtcn"), lab.seconds(1))
            reads.append({"history items": len(requests[0].history), "microseconds": 1e6 * cost})
    note = f"Reference: {lab.reference}. Small: {lab.small}. {lab.placement}"
    return Section(
        "Over HTTP",
        [
            Table(f"/v1/score with Redis, over {CONNECTIONS} connections", rows, note),
            Plot(
                "http", "/v1/score with Redis", "", "requests a second, log scale", bars, "bars", log_y=True
            ),
            Table("Redis's own CPU time for each of Penchant's reads", reads),
        ],
        "The peer is plain FastAPI, redis-py and hand-split ONNX Runtime, with no metrics, limits or checks. "
        "Penchant has all of those on. The default recipes are set to read the whole history.",
    )


def _redis_seconds(redis: Any, target: Target, seconds: float) -> float:
    before = redis.info()
    capacity(target, seconds)
    after = redis.info()
    system, user, commands = (
        after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user", "total_commands_processed")
    )
    return (system + user) / commands
