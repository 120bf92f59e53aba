"""`penchant ingest` beside `redis-cli --pipe` on ready-made commands, and what a user costs in Redis."""

from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from hiredis import pack_command
from redis import Redis

from penchant.errors import Unavailable
from penchant.reports.report import Row, Section, Table
from penchant.stores.redis.store import FORMAT_VERSION
from penchant_bench.fixtures import Fixtures, fill
from penchant_bench.processes import PENCHANT, Finished, program, redis_server, run_to_end
from penchant_bench.workloads import Shape, draw_requests

FIRST_TIMESTAMP = 1_700_000_000_000
KEY_PREFIX = f"penchant:v{FORMAT_VERSION}:default:user:"
EVENTS_A_USER = 50
PEER = "redis-cli --pipe, a ZADD an event"

Click = tuple[int, int, int]  # user, item and timestamp


def run(fixtures: Fixtures) -> Section:
    with fixtures.as_client(), redis_server(fixtures.other_core) as url, Redis.from_url(url) as redis:
        return Section(
            "Ingest and storage", [_ingest(fixtures, url, redis), _bytes_per_user(fixtures, url, redis)]
        )


def _ingest(fixtures: Fixtures, url: str, redis: Any) -> Table:
    count = fixtures.size(1_500_000, quick=2000)
    log, by_event, by_user = _write_files(fixtures.new_folder(), count)

    def ingest(store: str) -> Finished:
        return run_to_end([*PENCHANT, "ingest", log, "--store", store], fixtures.timed_core)

    def pipe(commands: Path) -> Finished:
        with commands.open("rb") as stdin:
            return run_to_end([program("redis-cli"), "-u", url, "--pipe"], fixtures.timed_core, stdin)

    into_redis: dict[str, Callable[[], Finished]] = {
        PEER: lambda: pipe(by_event),
        "redis-cli --pipe, a ZADD a user": lambda: pipe(by_user),
        "penchant ingest, Redis": lambda: ingest(url),
    }
    runs: dict[str, list[Finished]] = {name: [] for name in into_redis}
    contents = set()
    for _ in range(fixtures.size(3, quick=1)):
        for name, load in into_redis.items():
            redis.flushall()
            runs[name].append(load())
            users = len(redis.keys(f"{KEY_PREFIX}*"))
            contents.add((users, *redis.zrange(f"{KEY_PREFIX}u0", 0, -1, withscores=True)))
    if len(contents) > 1:
        raise Unavailable("penchant ingest and redis-cli stored different things, so they cannot be compared")
    runs["penchant ingest, SQLite"] = [ingest(f"sqlite:///{log.with_name('penchant.db')}")]

    seconds = {name: median(run.seconds for run in finished) for name, finished in runs.items()}
    rows: list[Row] = [
        {"way": name, "seconds": spent, "events/s": count / spent, "x first row": seconds[PEER] / spent}
        | {"peak MB": runs[name][-1].peak_megabytes}
        for name, spent in seconds.items()
    ]
    note = (
        "Times include starting the command. Only penchant ingest also reads, checks and groups a CSV file."
    )
    return Table(f"Loading {count:,} events, {EVENTS_A_USER} a user, on one core", rows, note)


def _write_files(folder: Path, count: int) -> tuple[Path, Path, Path]:
    """The same events as a CSV log in time order, as a command each, and as a command for each user."""
    random = np.random.default_rng(0)
    users, items = random.integers(count // EVENTS_A_USER, size=count), random.integers(100_000, size=count)
    rows: list[Click] = list(
        zip(users.tolist(), items.tolist(), range(FIRST_TIMESTAMP, FIRST_TIMESTAMP + count), strict=True)
    )
    log, by_event, by_user = (folder / name for name in ("events.csv", "by-event", "by-user"))
    lines = (f"u{user},i{item},{timestamp}\n" for user, item, timestamp in rows)
    log.write_text("user_id,item_id,timestamp\n" + "".join(lines))
    by_event.write_bytes(b"".join(_zadd(row[0], [row]) for row in rows))
    newest_first = (
        rows[at] for at in np.argsort(users, kind="stable")[::-1].tolist()
    )  # Redis likes that best
    by_user.write_bytes(b"".join(_zadd(*group) for group in groupby(newest_first, lambda row: row[0])))
    return log, by_event, by_user


def _zadd(user: int, rows: Iterable[Click]) -> bytes:
    pairs = (part for _, item, timestamp in rows for part in (str(timestamp), f"i{item}\0\0{timestamp}"))
    return pack_command(("ZADD", f"{KEY_PREFIX}u{user}", *pairs))  # type: ignore[arg-type]


def _bytes_per_user(fixtures: Fixtures, url: str, redis: Any) -> Table:
    users, items = fixtures.size(500, quick=20), [f"{item:010}" for item in range(10_000)]

    def used() -> int:
        memory = redis.info("memory")
        return memory["used_memory"] - memory["mem_clients_normal"]

    rows: list[Row] = []
    fill(url, draw_requests(items, Shape(1, 0), 1))  # Redis allocates statistics at each command's first use
    used()
    redis.object("encoding", next(redis.scan_iter(f"{KEY_PREFIX}*")))
    for events in (10, 20, 50, 100, 128, 129, 200, 1000):
        redis.flushall()
        before = used()
        fill(url, draw_requests(items, Shape(events, 0), users, first_user=10**8))
        size = (used() - before) / users
        encoding = redis.object("encoding", next(redis.scan_iter(f"{KEY_PREFIX}*"))).decode()
        rows.append(
            {"events": events, "bytes a user": size, "bytes an event": size / events, "encoding": encoding}
        )
    note = f"Ids of 10 bytes, no behaviour, and Redis {redis.info('server')['redis_version']} as it comes."
    return Table("Redis memory", rows, note)
