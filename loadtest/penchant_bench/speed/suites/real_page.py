"""The page that a site really serves, beside LightGBM's `predict` alone."""

from itertools import cycle
from time import perf_counter, thread_time

import numpy as np

from penchant.errors import UserError
from penchant.reports.report import Plot, Row, Section, Table
from penchant.reports.table import shown
from penchant.reports.timing import pinned
from penchant.simulation import Shop, write
from penchant_bench.processes import bytes_of_users, penchant, redis_server
from penchant_bench.quality.split import Split
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.generator import Generator, Target, post
from penchant_bench.speed.log_requests import LogRequests
from penchant_bench.speed.rates import Turn
from penchant_bench.speed.runners import as_commands, over_http
from penchant_train.data.dataset import Dataset
from penchant_train.data.loading import Sources, load_dataset

BASELINE = "LightGBM"
TREES, MANY, FEW, K = 200, 500, 20, 10
REGULARS, PAGES_A_USER = 200, 20


def page(fixtures: Fixtures) -> Section:
    folder, files = fixtures.new_folder(), fixtures.given.events
    source = " and ".join(file.name for file in files) or "a simulated log (no --events were given)"
    shop = fixtures.size(Shop(users=2000, items=3000), quick=Shop(users=30, items=40))
    files = files or [write(folder / "pages.parquet", shop.pages(30 * shop.users))]
    log, bundle, commands = load_dataset(Sources(files)), fixtures.given.model, {}
    if not log.shown.any():
        raise UserError("the real page needs impressions: give --events a file with labels of 1 and 0")
    if bundle is None:
        bundle, brief = folder / "dien", fixtures.size(None, quick=1)
        flags: Row = {"events": files, "model": "dien", "evolution": "scan", "epochs": brief, "device": "cpu"}
        commands["penchant train"] = penchant("train", out=folder, **flags)
    baseline, rows = {BASELINE: _predicting(fixtures, log)}, list[Row]()
    with redis_server(fixtures.other_core) as store:
        setup = as_commands(fixtures, commands | {"penchant ingest": penchant("ingest", *files, store=store)})
        with fixtures.serve(bundle, store=store) as server:
            pages = LogRequests(log, server)
            with Generator(Target(pages.port, [], pages.last)) as generator:
                generator.catch_up()
            crowds = {f"{len(users):,} users": users for users in (pages.users[:REGULARS], pages.users)}
            reads = {
                f"/v1/score of {count}, {crowd}": pages.asking("/v1/score", users, count)
                for count in (MANY, FEW)
                for crowd, users in crowds.items()
            }
            records = {
                f"/v1/rank of {MANY} with record, {crowd}": pages.asking(
                    "/v1/rank", users, MANY, k=K, record=True
                )
                for crowd, users in crowds.items()
            }
            events = {"/v1/events, one a request": pages.clicking(pages.users[:REGULARS])}
            # In this order, because each group's writes would change what the earlier ones read.
            for targets in reads, records, events:
                rows += over_http(fixtures, baseline | targets, 5, baseline).values()
            size = _bytes_an_item(fixtures, pages, store)
    ratios = {row["way"]: row[f"x {BASELINE}"] for row in rows}
    scoring, ranking = (shown(ratios[next(iter(group))], 2) for group in (reads, records))
    note = (
        f"{BASELINE} is predict alone: {TREES} trees over its counters, for {MANY} rows that are ready in "
        "memory. It takes turns with the rows below it. Writes include the wait for counting to catch up. "
        f"{fixtures.placement}"
    )
    return Section(
        "The real page",
        [
            Table(
                "Requests a second", [{"way": row["way"], f"x {BASELINE}": None} | row for row in rows], note
            ),
            Plot("page", "The real page", "", f"times {BASELINE}", {"": list(ratios.items())}, "bars"),
            Table(
                "Setting it up",
                list(setup.values()),
                f"The server was ready in {server.ready_seconds:.1f} s.",
            ),
        ],
        f"A DIEN with the scan and live signals, on {source}. Redis holds the log. Requests come from the "
        "users who were shown most, and then from all.",
        f"On {source}, /v1/score of {MANY} candidates is {scoring} times as fast as {BASELINE}'s predict "
        f"alone, and /v1/rank with record {ranking} times. An item shown takes {size:.0f} bytes of Redis, "
        "with its model, its score and what counting keeps for its user.",
    )


def _predicting(fixtures: Fixtures, log: Dataset) -> Turn:
    """A turn of the baseline, on the server's core."""
    peer = Split(Sources([]), log, np.zeros_like(log.shown)).peer()
    trees, table = peer.fit(log.clicked, TREES), peer.table[log.shown]
    batches = cycle(table[np.random.default_rng(0).integers(len(table), size=(64, MANY))])

    def turn(seconds: float) -> Row:
        with pinned(fixtures.timed_core):
            started, worked, calls = perf_counter(), thread_time(), 0
            while (spent := perf_counter() - started) < seconds or not calls:
                trees.predict(next(batches), num_threads=1)
                calls += 1
        return {"requests/s": calls / spent, "CPU ms each": 1000 * (thread_time() - worked) / calls}

    return turn


def _bytes_an_item(fixtures: Fixtures, pages: LogRequests, store: str) -> float:
    """New users are each shown some pages, a minute apart."""
    users = [f"{10**9 + user}" for user in range(fixtures.size(REGULARS, quick=5))]
    with Generator(Target(pages.port, [], pages.last)) as generator:
        before = bytes_of_users(store)
        for number in range(PAGES_A_USER):
            fields = {"k": K, "record": True, "timestamp": pages.now - 60_000 * (PAGES_A_USER - number)}
            for user_id in users:
                generator.exchange(post("/v1/rank", pages.body(user_id, FEW) | fields))
        generator.catch_up()
    return (bytes_of_users(store) - before) / (len(users) * PAGES_A_USER * K)
