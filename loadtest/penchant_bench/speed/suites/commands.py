"""Whole commands: starting, loading and reading a store, and training."""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path
from time import sleep

import numpy as np
from hiredis import pack_command

from penchant.records.history import Item
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import usable_cores
from penchant.simulation import START, Shop, write
from penchant.stores import StoreOptions, open_store
from penchant_bench.processes import (
    Command,
    bytes_of_users,
    penchant,
    program,
    redis_bytes,
    redis_server,
    run_to_end,
)
from penchant_bench.speed.fixtures import Fixtures, fill
from penchant_bench.speed.runners import as_commands
from penchant_bench.speed.workloads import Shape, draw_requests
from penchant_train.data.loading import Sources, load_dataset

EVENTS_A_USER = 50
PAGE, PAGES_A_USER, ITEMS, CLICK_RATE = 10, 20, 10_000, 0.08
COPY = "import duckdb, sys; duckdb.read_csv(sys.argv[1]).order('user_id, timestamp').to_parquet(sys.argv[2])"


def startup(fixtures: Fixtures) -> Section:
    commands = {"penchant --help": penchant("--help"), "Python alone": [sys.executable, "-c", "pass"]}
    note = "A first start compiles the kernel. Later ones find it in Numba's cache."
    servers = Table("penchant serve with the reference DIEN", list(_starts(fixtures)), note, names=2)
    return Section("Start-up", [Table("Commands", list(as_commands(fixtures, commands).values())), servers])


def _starts(fixtures: Fixtures) -> Iterator[Row]:
    count, stores = fixtures.size(200_000, quick=300), (fixtures.redis, fixtures.sqlite)

    async def put_items(url: str) -> None:
        async with open_store(url, StoreOptions(namespace="live", timeout=60)) as store:
            for start in range(0, count, 10_000):
                numbers = range(start, min(count, start + 10_000))
                await store.put_items(
                    [Item(f"new{number}", {"title": f"Item {number}"}) for number in numbers]
                )

    for url in stores:
        asyncio.run(put_items(url))
    cache = fixtures.size({"NUMBA_CACHE_DIR": str(fixtures.new_folder())}, quick={})
    starts = [("first", "default", fixtures.redis)] + [("later", "default", url) for url in stores]
    for start, namespace, url in starts + [(f"with {count:,} live items", "live", url) for url in stores]:
        with fixtures.serve(
            fixtures.reference_bundle, variables=cache, store=url, namespace=namespace
        ) as server:
            spent, rest = server.process.cpu_seconds(), fixtures.seconds(3)
            sleep(rest)
            yield {
                "start": start,
                "store": url.partition(":")[0],
                "ready after s": server.ready_seconds,
                "resident MB": server.process.resident_megabytes(),
                "idle CPU %": 100 * (server.process.cpu_seconds() - spent) / rest,
            }


def ingest(fixtures: Fixtures) -> Section:
    count, folder, random = (
        fixtures.size(1_500_000, quick=2000),
        fixtures.new_folder(),
        np.random.default_rng(0),
    )
    users, items = random.integers(count // EVENTS_A_USER, size=count), random.integers(100_000, size=count)
    times = START + np.arange(count)
    log = write(folder / "events.csv", {"user_id": users, "item_id": items, "timestamp": times})
    events = zip(users.tolist(), items.tolist(), times.tolist(), strict=True)
    ready = b"".join(pack_command(("ZADD", user, time, f"{item}:{time}")) for user, item, time in events)  # type: ignore[arg-type]
    (folder / "commands").write_bytes(ready)
    with redis_server(fixtures.other_core) as url:
        pipe = ["sh", "-c", '"$0" -u "$1" --pipe < "$2"', program("redis-cli"), url, folder / "commands"]
        note = "redis-cli is handed a ready-made ZADD for each event. Penchant also reads, checks and counts."
        loading = _on_both_stores(fixtures, {"redis-cli": pipe}, [["ingest", log]], count, "event", note)
    with redis_server(fixtures.other_core) as url:
        users_each, ids, sizes = fixtures.size(500, quick=20), [f"{item:010}" for item in range(ITEMS)], []
        for at, length in enumerate((10, 20, 50, 100, 128, 129, 200, 1000)):
            before = bytes_of_users(url)
            fill(url, draw_requests(ids, Shape(length, 0), users_each, 10**8 + at * users_each))
            run_to_end(penchant("recount", store=url), usable_cores())
            sizes.append({"events": length, "bytes a user": (bytes_of_users(url) - before) / users_each})
    return Section("Ingest and storage", [loading, Table("Redis memory, with ids of 10 bytes", sizes)])


def impressions(fixtures: Fixtures) -> Section:
    tables, folder = [], fixtures.new_folder()
    for count in fixtures.size((100_000, 1_000_000), quick=(2000,)):
        log = _write_pages(folder / "log.csv", count)
        peer: dict[str, Command] = {"DuckDB": [sys.executable, "-c", COPY, log, folder / "peer.parquet"]}
        commands: list[list] = [
            ["ingest", log],
            ["dump", "--out", folder / "dump.parquet"],
            ["results"],
            ["recount"],
        ]
        note = "DuckDB copies the rows from CSV to sorted Parquet."
        tables.append(_on_both_stores(fixtures, peer, commands, count, "item shown", note))
    method = f"Ids have 10 bytes, a page {PAGE} items with scores, and a user {PAGES_A_USER} pages."
    return Section("Impressions", tables, method)


def _on_both_stores(
    fixtures: Fixtures, peer: dict[str, Command], commands: list[list], count: int, unit: str, note: str
) -> Table:
    with redis_server(fixtures.other_core) as url:
        stores, before = (
            {"Redis": url, "SQLite": f"sqlite:///{fixtures.new_folder()}/store.db"},
            redis_bytes(url),
        )
        ours = {
            f"{each[0]}, {name}": penchant(*each, store=stores[name]) for name in stores for each in commands
        }
        rows = [
            row | {"rows/s": count / row["seconds"]}
            for row in as_commands(fixtures, peer | ours, peer).values()
        ]
        size = (
            f"Redis took {(redis_bytes(url) - before) / count:.0f} bytes for each {unit}, counters included."
        )
    return Table(f"{count:,} rows, on one core", rows, f"{note} {size}")


def _write_pages(path: Path, count: int) -> Path:
    """In the form of a dump, so that the pages have scores, and are in an A/B test."""
    random, (page, position) = np.random.default_rng(0), np.divmod(np.arange(count), PAGE)
    user = page % (count // (PAGE * PAGES_A_USER))
    columns = {
        "user_id": 10**9 + user,
        "item_id": 10**9 + (random.integers(ITEMS, size=count // PAGE)[page] + 7 * position) % ITEMS,
        "timestamp": START + 1000 * page,
        "label": (random.random(count) < CLICK_RATE).astype(np.int8),
        "position": position,
        "score": random.random(count).round(8),
        "request_id": 10**15 + page,
        **dict.fromkeys(("model", "arm"), np.array(["dien", "rtcn"])[user % 2]),
        "test": np.full(count, "benchmark"),
        "traffic_share": np.full(count, 0.5),
        "penchant_form": np.full(count, '{"version": 2}'),
        "version": np.ones(count, int),
        "penchant_dump": np.full(count, "impression"),
    }
    return write(path, columns)


def training(fixtures: Fixtures) -> Section:
    models, events = fixtures.new_folder(), fixtures.size(50_000, quick=2000)
    shop = Shop(users=events // 25, items=events // 25)
    log = fixtures.given.events or [write(models / "simulated.csv", shop.events(events))]
    newest, rows = int(np.quantile(load_dataset(Sources(log)).timestamp, 0.9)), list[Row]()
    for kind in fixtures.size(("dien", "rtcn"), quick=("rtcn",)):
        brief = fixtures.size([], quick=["--epochs=1"])
        commands = {
            "train": penchant("train", *brief, events=log, model=kind, out=models, device="cpu"),
            "export": penchant("export", models / kind / "checkpoints" / "1.pt", out=models),
            "evaluate": penchant("evaluate", models / kind, events=log, test_from=newest),
        }
        rows += as_commands(fixtures, commands, kind=kind).values()
    return Section("Training", [Table(f"Default recipes on {log[0].name}, on one core", rows, names=2)])
