"""Requests a second over HTTP, for servers that take turns under the same load."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import median
from time import thread_time

import numpy as np
import orjson

from penchant.errors import Unavailable
from penchant.reports.report import Row
from penchant.reports.timing import interleave
from penchant_bench.processes import Server
from penchant_bench.speed.generator import Generator, Target, TimedReply, post
from penchant_bench.speed.workloads import Request

CONNECTIONS = 4
ROUNDS = 5

Turn = Callable[
    [float], Row
]  # a contender that is no server: it works for so many seconds, and gives its rate


def asking(server: Server, requests: Iterable[Request], path: str = "/v1/score", **fields: object) -> Target:
    return Target(server.port, [post(path, request.body() | fields) for request in requests])


def first_reply(target: Target) -> dict:
    with Generator(target) as generator:
        return orjson.loads(generator.exchange())


def compare_rates(
    targets: Mapping[str, Target | Turn], seconds_each: float, connections: int = CONNECTIONS
) -> dict[str, Row]:
    """The medians over several turns each, after one to warm up."""
    with ExitStack() as stack:
        turns = {
            name: partial(_turn, name, stack.enter_context(Generator(target)), connections)
            if isinstance(target, Target)
            else target
            for name, target in targets.items()
        }
        timings = interleave(turns, [seconds_each / ROUNDS], 0, least_rounds=ROUNDS)
    return {
        name: {column: median(turn[column] for turn in timing.results) for column in timing.results[0]}
        for name, timing in timings.items()
    }


def capacity(target: Target, seconds: float) -> float:
    return compare_rates({"the server": target}, seconds)["the server"]["requests/s"]


def _turn(name: str, generator: Generator, connections: int, seconds: float) -> Row:
    server_cpu, catches_up = generator.target.cpu_seconds, bool(generator.target.last)
    spent, worked = thread_time(), server_cpu() if server_cpu else 0
    replies = generator.saturate(seconds, connections)
    spent = thread_time() - spent
    statuses = Counter(reply.status for reply in replies)
    if statuses.keys() - {200, 503}:
        raise Unavailable(f"{name} failed under load. Its replies by status: {dict(statuses)}")
    elapsed = max(reply.due + reply.seconds for reply in replies)
    waited = generator.catch_up() if catches_up else 0
    return {
        "requests/s": statuses[200] / (elapsed + waited),
        **({"acknowledged/s": statuses[200] / elapsed} if catches_up else {}),
        **({"CPU ms each": 1000 * (server_cpu() - worked) / len(replies)} if server_cpu else {}),
        "median ms": percentile_ms(replies, 50),
        "generator CPU %": round(100 * spent / elapsed),  # near 100, it set the pace, and not the server
    }


def percentile_ms(replies: Sequence[TimedReply], percent: float) -> float:
    return 1000 * float(np.percentile([reply.seconds for reply in replies], percent))


def poisson_arrivals(rate: float, seconds: float, start: float = 0.0) -> list[float]:
    """Exactly `rate * seconds` of them: given their number, Poisson arrivals are uniformly spread."""
    times = np.random.default_rng(0).uniform(start, start + seconds, max(1, round(rate * seconds)))
    return sorted(times.tolist())
