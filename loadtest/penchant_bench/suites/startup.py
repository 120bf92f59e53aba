"""How long commands and servers take to start, and what a server costs at rest."""

import asyncio
import sys
from collections.abc import Callable
from statistics import median
from time import sleep

from penchant import Model
from penchant.errors import Unavailable
from penchant.records.history import Item
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import interleave
from penchant.stores import StoreOptions, open_store
from penchant_bench.fixtures import Fixtures
from penchant_bench.generator import Target, post
from penchant_bench.processes import PENCHANT, Command, run_to_end
from penchant_bench.rates import asking, capacity, first_reply
from penchant_train.models.random_weights import CATEGORIES

COMMANDS = {"penchant --help": [*PENCHANT, "--help"], "Python alone": [sys.executable, "-c", "pass"]}


def run(fixtures: Fixtures) -> Section:
    with fixtures.as_client():
        return Section("Start-up", [_commands(fixtures), _servers(fixtures), _live_items(fixtures)])


def _commands(fixtures: Fixtures) -> Table:
    def starting(command: Command) -> Callable[[int], float]:
        return lambda _: run_to_end(command, fixtures.timed_core).seconds

    timings = interleave(
        {name: starting(command) for name, command in COMMANDS.items()}, [0], fixtures.seconds(1.5)
    )
    rows = [{"command": name, "ms": 1000 * median(timing.results)} for name, timing in timings.items()]
    return Table("Commands", rows)


def _servers(fixtures: Fixtures) -> Table:
    kernel_cache = fixtures.size({"NUMBA_CACHE_DIR": str(fixtures.new_folder())}, quick={})
    rows: list[Row] = []
    for start, store in (("first", fixtures.redis), ("later", fixtures.redis), ("later", fixtures.sqlite)):
        with fixtures.serve(fixtures.reference_bundle, variables=kernel_cache, store=store) as server:
            process, rest = server.process, fixtures.seconds(3)
            at_start, spent = process.resident_megabytes(), process.cpu_seconds()
            sleep(rest)
            spent = process.cpu_seconds() - spent
            capacity(asking(server, fixtures.workloads["reference"]), fixtures.seconds(0.5))
            rows.append(
                {
                    "start": start,
                    "store": store.partition(":")[0],
                    "ready after s": server.ready_seconds,
                    "resident MB": at_start,
                    "after load MB": process.resident_megabytes(),
                    "idle CPU %": 100 * spent / rest,
                }
            )
    note = "A first start compiles the kernel. Later ones find it in Numba's cache."
    return Table("penchant serve with the reference DIEN, on one core", rows, note, names=2)


def _live_items(fixtures: Fixtures) -> Table:
    count = fixtures.size(200_000, quick=300)
    items = [
        Item(f"new{number}", {"category": CATEGORIES[number % len(CATEGORIES)], "title": f"Item {number}"})
        for number in range(count)
    ]

    async def put(url: str) -> None:
        async with open_store(url, StoreOptions(namespace="live", timeout=60)) as store:
            for start in range(0, count, 10_000):
                await store.put_items(items[start : start + 10_000])

    bundle = fixtures.default_bundle("dien")
    Model.load(bundle, device="cpu")  # so that its kernels are in the cache
    rows: list[Row] = []
    for url in (fixtures.redis, f"sqlite:///{fixtures.new_folder() / 'live.db'}"):
        asyncio.run(put(url))
        with fixtures.serve(bundle, store=url, namespace="live") as server:
            newest = post("/v1/score", {"user_id": "u0", "candidates": [items[-1].item_id]})
            if first_reply(Target(server.port, [newest]))["unknown_items"]:
                raise Unavailable("the server was ready before it knew the live items")
            rows.append(
                {"store": url.partition(":")[0], "ready after s": server.ready_seconds}
                | {"resident MB": server.process.resident_megabytes()}
            )
    return Table(f"The default DIEN, with {count:,} items in the store that its bundle lacks", rows)
