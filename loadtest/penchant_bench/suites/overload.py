"""Three times what a server can take, and then a quiet spell."""

import math
from collections import Counter
from collections.abc import Sequence

from penchant.reports.report import Plot, Row, Section, Table
from penchant_bench.fixtures import Fixtures
from penchant_bench.generator import Generator, TimedReply
from penchant_bench.rates import asking, capacity, percentile_ms, poisson_arrivals
from penchant_bench.workloads import draw_requests

OVERLOAD, QUIET = 3, 0.25  # times capacity
NORMAL_IN_A_ROW = 10
NORMAL_SLOWNESS = 5  # times the median before the overload


def run(fixtures: Fixtures) -> Section:
    # A quick run's usual short durations and tiny requests would never fill the queue.
    calibration, seconds, spell = map(fixtures.seconds, fixtures.size((3, 30, 4), quick=(25, 100, 150)))
    shape = fixtures.size(fixtures.reference, quick=fixtures.reference._replace(candidates=10_000))
    with fixtures.as_client(), fixtures.serve(fixtures.reference_bundle) as server:
        target = asking(server, draw_requests(fixtures.items, shape))
        most = capacity(target, calibration)
        with Generator(target) as generator:
            quiet_ms = percentile_ms(generator.offer(poisson_arrivals(QUIET * most, spell / 4)), 50)
            arrivals = poisson_arrivals(OVERLOAD * most, seconds)
            with server.process.watching_memory(seconds / 30) as memory:
                replies = sorted(generator.offer(arrivals + poisson_arrivals(QUIET * most, spell, seconds)))
    during, after = replies[: len(arrivals)], replies[len(arrivals) :]
    statuses = Counter(reply.status for reply in during)
    served_in_time = sum(reply.status == 200 and reply.due + reply.seconds <= seconds for reply in during)
    normal = normal_from(after, NORMAL_SLOWNESS * quiet_ms / 1000)
    summary: Row = {
        "capacity/s": most,
        "offered/s": len(during) / seconds,
        "served/s": served_in_time / seconds,
        "% of capacity": 100 * served_in_time / seconds / most,
        "normal after s": None if normal is None else normal - seconds,
        "MB before": memory[0][1],
        "MB half-way": memory[len(memory) // 2][1],
        "MB at most": max(megabytes for _, megabytes in memory),
    }
    by_status: list[Row] = [
        {"status": str(status or "dropped"), "replies": count}
        | {f"p{p} ms": percentile_ms([r for r in during if r.status == status], p) for p in (50, 99)}
        for status, count in sorted(statuses.items())
    ]
    note = (
        f"Normal is {NORMAL_IN_A_ROW} successes in a row, each within {NORMAL_SLOWNESS} times the earlier "
        f"median, at {QUIET:.0%} of capacity. {fixtures.placement}"
    )
    return Section(
        "Overload",
        [
            Table(f"{OVERLOAD} times capacity for {seconds:g} s, on the reference workload", [summary], note),
            Table("Replies during the overload", by_status),
            Plot("overload", "Replies in each second", "seconds", "replies", _timeline(replies)),
        ],
    )


def normal_from(replies: Sequence[TimedReply], slowest: float) -> float | None:
    """When the first of a run of quick successes was due."""
    normal = [reply.status == 200 and reply.seconds <= slowest for reply in replies]
    starts = range(len(replies) - NORMAL_IN_A_ROW + 1)
    return next((replies[at].due for at in starts if all(normal[at : at + NORMAL_IN_A_ROW])), None)


def _timeline(replies: Sequence[TimedReply]) -> dict[str, list[tuple[float, float]]]:
    counts = Counter((reply.status, math.ceil(reply.due + reply.seconds)) for reply in replies)
    seconds = range(1, math.ceil(replies[-1].due) + 1)
    statuses = sorted({status for status, _ in counts})
    return {
        f"status {status}": [(second, counts[status, second]) for second in seconds] for status in statuses
    }
