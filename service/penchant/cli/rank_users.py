"""`penchant rank`: the serving path for every user, in a process for each core, and into a file."""

import asyncio
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import orjson

from penchant.cli.progress import counted, place_of, progress_bar, stderr
from penchant.errors import UserError
from penchant.files import Layout, connect, named, read_users
from penchant.files.database import Database
from penchant.files.rankings import write_rankings
from penchant.process.log_format import configure_logging
from penchant.serving.refusals import Refusal
from penchant.serving.request import Caller, ScoringRequest
from penchant.serving.service import Service
from penchant.serving.settings import Settings
from penchant.serving.traffic_split import with_default_model
from penchant.stores import open_store

USERS_PER_TASK = 100


class Mailing(NamedTuple):
    settings: Settings
    model: str | None
    k: int


def rank_users(mailing: Mailing, users: Path | None, layout: Layout, out: Path) -> None:
    if users and users.resolve() == out.resolve():
        raise UserError("--out would replace the file of --users. Choose another name")
    with connect() as db:
        if users:
            table = read_users(db, users, layout, features=())
            stderr.print(f"{named(users)}: {table.summary()}")
            source, lack = table.name, f"{named(users)} lists no users"
        else:
            source, lack = "stored", asyncio.run(_list_stored_users(db, mailing.settings))
        db.execute(f"CREATE TABLE wanted AS SELECT DISTINCT user_id FROM {source} ORDER BY 1")
        [(count,)] = db.execute("SELECT count(*) FROM wanted").fetchall()
        if not count:
            raise UserError(lack)
        rows = write_rankings(out, _rankings(mailing, db, count))
    print(f"wrote {counted(rows, 'row')} for {counted(count, 'user')} to {out}")


async def _list_stored_users(db: Database, settings: Settings) -> str:
    """Into the table `stored`. Returns what to say if there are none."""
    db.execute("CREATE TABLE stored (user_id VARCHAR)")
    async with open_store(settings.store, settings.store_options()) as store:
        async for users in store.all_users():
            # As JSON, because DuckDB binds Python values far more slowly than it parses.
            db.execute(
                """INSERT INTO stored SELECT unnest(from_json(?, '["VARCHAR"]'))""",
                [orjson.dumps(users).decode()],
            )
        return f"{place_of(store)} holds no users: check --store and --namespace"


def _rankings(mailing: Mailing, db: Database, count: int) -> Iterator[bytes]:
    """In the users' order. Only a few tasks are under way at once, which bounds the memory."""
    workers = min(mailing.settings.workers, -(-count // USERS_PER_TASK))
    db.execute("FROM wanted")
    tasks = iter(lambda: [user_id for (user_id,) in db.fetchmany(USERS_PER_TASK)], [])
    under_way: deque[Future[bytes]] = deque()
    context = multiprocessing.get_context("spawn")  # DuckDB's threads would not survive a fork
    with ProcessPoolExecutor(workers, context, _follow_parent) as pool, progress_bar() as progress:
        bar = progress.add_task("users", total=count)
        for start in range(0, count, USERS_PER_TASK):
            for users in itertools.islice(tasks, 2 * workers - len(under_way)):
                under_way.append(pool.submit(_rank, mailing, users))
            yield under_way.popleft().result()
            progress.update(bar, completed=min(start + USERS_PER_TASK, count))


def _follow_parent() -> None:
    """The parent answers Ctrl-C, and no worker outlives it."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


@cache
def _open(settings: Settings) -> tuple[asyncio.Runner, Service]:
    configure_logging("text", "warning")
    runner, service = asyncio.Runner(), Service(with_default_model(replace(settings, threads=1)))
    runner.run(service.open(serving=False))
    return runner, service


def _rank(mailing: Mailing, users: list[str]) -> bytes:
    """A line of JSON for each user."""
    runner, service = _open(mailing.settings)

    async def lines() -> bytes:
        ranked = []
        for user_id in users:
            request = ScoringRequest(user_id, k=mailing.k, model=mailing.model)
            answer = (await service.scorer.answer(request, Caller(perf_counter()))).answer
            ranked.append({"user_id": user_id, "items": answer.items, "scores": answer.scores})
        return b"".join(orjson.dumps(each, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n" for each in ranked)

    try:
        return runner.run(lines())
    except Refusal as refusal:
        raise UserError(str(refusal)) from None
