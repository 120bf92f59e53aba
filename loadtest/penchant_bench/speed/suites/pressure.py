"""A server at half of its capacity, far past it, and with a second core."""

import math
from collections import Counter
from collections.abc import Sequence

from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.timing import pinned
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.generator import Generator, TimedReply
from penchant_bench.speed.rates import asking, capacity, percentile_ms, poisson_arrivals
from penchant_bench.speed.runners import in_process, over_http
from penchant_bench.speed.workloads import draw_requests, load, scoring

OVERLOAD, QUIET = 3, 0.25  # times capacity
NORMAL_IN_A_ROW = 10
NORMAL_SLOWNESS = 5  # times the median before the overload


def latency(fixtures: Fixtures) -> Section:
    rows: list[Row] = []
    with pinned(fixtures.other_core), fixtures.serve(fixtures.reference_bundle) as server:
        for (workload, requests), seconds in zip(fixtures.workloads.items(), (12, 4), strict=True):
            most = capacity(target := asking(server, requests), fixtures.seconds(2))
            with Generator(target) as generator:
                replies = generator.offer(poisson_arrivals(most / 2, fixtures.seconds(seconds)))
            rows += [{"workload": workload, "capacity/s": most} | row for row in _by_status(replies)]
    note = f"Latency counts from when a request was due, however late it was sent. {fixtures.placement}"
    return Section("Latency", [Table("/v1/score at half of capacity, with Poisson arrivals", rows, note)])


def overload(fixtures: Fixtures) -> Section:
    # A quick run's usual short durations and tiny requests would never fill the queue.
    calibration, seconds, spell = map(fixtures.seconds, fixtures.size((3, 30, 4), quick=(25, 100, 150)))
    shape = fixtures.size(fixtures.reference, quick=fixtures.reference._replace(candidates=10_000))
    with pinned(fixtures.other_core), fixtures.serve(fixtures.reference_bundle) as server:
        most = capacity(target := asking(server, draw_requests(fixtures.items, shape)), calibration)
        with Generator(target) as generator:
            quiet_ms = percentile_ms(generator.offer(poisson_arrivals(QUIET * most, spell / 4)), 50)
            arrivals = poisson_arrivals(OVERLOAD * most, seconds)
            with server.process.watching_memory(seconds / 30) as megabytes:
                replies = sorted(generator.offer(arrivals + poisson_arrivals(QUIET * most, spell, seconds)))
    during, after = replies[: len(arrivals)], replies[len(arrivals) :]
    served_in_time = sum(reply.status == 200 and reply.due + reply.seconds <= seconds for reply in during)
    normal = normal_from(after, NORMAL_SLOWNESS * quiet_ms / 1000)
    summary: Row = {
        "capacity/s": most,
        "served, % of capacity": 100 * served_in_time / seconds / most,
        "normal after s": None if normal is None else normal - seconds,
        "MB before": megabytes[0],
        "MB at most": max(megabytes),
    }
    note = (
        f"Normal is {NORMAL_IN_A_ROW} successes in a row, each within {NORMAL_SLOWNESS} times the earlier "
        f"median, at {QUIET:.0%} of capacity. {fixtures.placement}"
    )
    counts = Counter((reply.status, math.ceil(reply.due + reply.seconds)) for reply in replies)
    span = range(1, math.ceil(replies[-1].due) + 1)
    timeline = {f"status {status}": [(at, counts[status, at]) for at in span] for status, _ in sorted(counts)}
    return Section(
        "Overload",
        [
            Table(f"{OVERLOAD} times capacity for {seconds:g} s, on the reference workload", [summary], note),
            Table("Replies during the overload", _by_status(during)),
            Plot("overload", "Replies in each second", "seconds", "replies", timeline),
        ],
    )


def cores(fixtures: Fixtures) -> Section:
    two, bundle, requests = fixtures.cores[-2:], fixtures.reference_bundle, fixtures.workloads["reference"]
    with (
        fixtures.serve(bundle) as single,
        fixtures.serve(bundle, cores=two, threads=2) as threads,
        fixtures.serve(bundle, cores=two, workers=2) as workers,
    ):
        servers = {"one core": single, "two cores, --threads 2": threads, "two cores, --workers 2": workers}
        targets = {name: asking(server, requests) for name, server in servers.items()}
        rates = over_http(fixtures, targets, 5, ["one core"], connections=16)  # so that each worker gets some
        many = [row | {"MB": servers[name].process.proportional_megabytes()} for name, row in rates.items()]
    with pinned(two):
        contenders = {f"threads={count}": scoring(load(bundle, threads=count)) for count in (1, 2)}
        one = list(in_process(fixtures, contenders, requests, 2, ["threads=1"], same_scores=True).values())
    return Section(
        "Two cores",
        [
            Table("/v1/score on the reference workload", many, "Memory that workers share counts once."),
            Table("One such request through Model.score", one),
        ],
        f"Cores allowed: {len(fixtures.cores)}. With two, the generator and Redis share the server's.",
    )


def normal_from(replies: Sequence[TimedReply], slowest: float) -> float | None:
    """When the first of a run of quick successes was due."""
    normal = [reply.status == 200 and reply.seconds <= slowest for reply in replies]
    starts = range(len(replies) - NORMAL_IN_A_ROW + 1)
    return next((replies[at].due for at in starts if all(normal[at : at + NORMAL_IN_A_ROW])), None)


def _by_status(replies: Sequence[TimedReply]) -> list[Row]:
    return [
        {"status": str(status or "dropped"), "replies": count}
        | {f"p{p} ms": percentile_ms([r for r in replies if r.status == status], p) for p in (50, 95, 99)}
        for status, count in sorted(Counter(reply.status for reply in replies).items())
    ]
