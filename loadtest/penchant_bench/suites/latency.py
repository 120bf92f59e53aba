"""The tail of latency at half of capacity, with Poisson arrivals."""

from penchant.reports.report import Row, Section, Table
from penchant_bench.fixtures import Fixtures
from penchant_bench.generator import Generator
from penchant_bench.rates import asking, capacity, percentile_ms, poisson_arrivals


def run(fixtures: Fixtures) -> Section:
    rows: list[Row] = []
    with fixtures.as_client(), fixtures.serve(fixtures.reference_bundle) as server:
        for (workload, requests), seconds in zip(fixtures.workloads.items(), (12, 4), strict=True):
            target = asking(server, requests)
            most = capacity(target, fixtures.seconds(2))
            with Generator(target) as generator:
                replies = generator.offer(poisson_arrivals(most / 2, fixtures.seconds(seconds)))
            ms = {f"p{percent} ms": percentile_ms(replies, percent) for percent in (50, 95, 99)}
            rows.append(
                {"workload": workload, "capacity/s": most, "offered/s": most / 2, "requests": len(replies)}
                | {"failed": sum(reply.status != 200 for reply in replies)}
                | ms
                | {"p99 / p50": ms["p99 ms"] / ms["p50 ms"]}
            )
    note = f"Latency counts from when a request was due, however late it was sent. {fixtures.placement}"
    return Section("Latency", [Table("/v1/score at half of capacity, with Poisson arrivals", rows, note)])
