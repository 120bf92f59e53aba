"""`ingest`, `dump` and `results` on a log of impressions, and the memory that it takes in Redis."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from redis import Redis

from penchant import simulation
from penchant.reports.report import Row, Section, Table
from penchant_bench.fixtures import Fixtures
from penchant_bench.processes import PENCHANT, redis_server, run_to_end

PAGE, PAGES_A_USER, ITEMS, CLICK_RATE = 10, 20, 10_000, 0.08
FIRST_TIMESTAMP = 1_700_000_000_000
PEER = "DuckDB, the same rows from CSV to sorted Parquet"
COPY = "import duckdb, sys; duckdb.read_csv(sys.argv[1]).order('user_id, timestamp').to_parquet(sys.argv[2])"
KEYS = {"an item shown": ("pages:*", "shown:*", "counted:*"), "an item's counters": ("{counters}:*",)}


def run(fixtures: Fixtures) -> Section:
    count, folder = fixtures.size(1_000_000, quick=2000), fixtures.new_folder()
    log, items = _write_log(folder / "log.csv", count)
    runs = {PEER: run_to_end([sys.executable, "-c", COPY, log, folder / "peer.parquet"], fixtures.timed_core)}
    with fixtures.as_client(), redis_server(fixtures.other_core) as url, Redis.from_url(url) as redis:
        for name, store in (("Redis", url), ("SQLite", f"sqlite:///{folder / 'penchant.db'}")):
            for command in (["ingest", log], ["dump", "--out", folder / "dump.parquet"], ["results"]):
                finished = run_to_end([*PENCHANT, *command, "--store", store], fixtures.timed_core)
                runs[f"penchant {command[0]}, {name}"] = finished
        sizes: list[Row] = [
            {"for": name, "bytes": _bytes(redis, patterns) / number}
            for (name, patterns), number in zip(KEYS.items(), (count, items), strict=True)
        ]
    rows: list[Row] = [
        {"way": name, "seconds": run.seconds, "items/s": count / run.seconds, "peak MB": run.peak_megabytes}
        for name, run in runs.items()
    ]
    times = Table(f"{count:,} items shown, on one core", rows, "Times include starting the command.")
    note = (
        f"Ids of 10 bytes, pages of {PAGE} with a model and scores, and {PAGE * PAGES_A_USER} items a user."
    )
    return Section("Impressions", [times, Table("Redis memory", sizes, note)])


def _write_log(path: Path, count: int) -> tuple[Path, int]:
    """In the form of a dump, so that models and scores are stored too. Also the number of distinct items."""
    random, (page, position) = np.random.default_rng(0), np.divmod(np.arange(count), PAGE)
    user = page % (count // (PAGE * PAGES_A_USER))
    item = (random.integers(ITEMS, size=count // PAGE)[page] + 7 * position) % ITEMS
    columns = {
        "user_id": 10**9 + user,
        "item_id": 10**9 + item,
        "timestamp": FIRST_TIMESTAMP + 1000 * page,
        "label": (random.random(count) < CLICK_RATE).astype(np.int8),
        "position": position,
        "score": random.random(count).round(8),
        "request_id": 10**15 + page,
        "model": np.array(["dien", "rtcn"])[user % 2],
        "version": np.ones(count, int),
        "penchant_dump": np.full(count, "impression"),
    }
    return simulation.write(path, columns), len(np.unique(item))


def _bytes(redis: Any, patterns: tuple[str, ...]) -> int:
    keys = (key for pattern in patterns for key in redis.scan_iter(f"penchant:*:{pattern}", 1000))
    return sum(redis.memory_usage(key, samples=0) for key in keys)
