"""`penchant rank`: the serving path for every user, in a process for each core, and into a file."""

import asyncio
import itertools
import json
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

import orjson

from penchant.cli.progress import counted, place_of, progress_bar, stderr
from penchant.errors import UserError
from penchant.files import Layout, connect, named, read_users
from penchant.files.database import Database
from penchant.files.rankings import write_rankings
from penchant.http.schemas import RankRequest, parse
from penchant.process.log_format import configure_logging
from penchant.serving.pages import answer_page
from penchant.serving.refusals import Refusal
from penchant.serving.request import Caller, ScoringRequest
from penchant.serving.service import Service
from penchant.serving.settings import Settings
from penchant.serving.traffic_split import with_default_model
from penchant.stores import open_store

USERS_PER_TASK = 100
REMEDY = "check --store and --namespace"


def shared_request(text: str, settings: Settings, **flags: object) -> ScoringRequest:
    """What is asked for every user. The JSON's fields come before the flags."""
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.keys() & {"user_id", "split_key", "explain"}:
            raise UserError(
                "expected a JSON object with fields of /v1/rank, but for user_id, split_key and explain"
            )
        return parse(
            RankRequest, json.dumps(flags | fields | {"user_id": "anyone"}).encode(), settings
        ).for_serving()
    except (Refusal, ValueError, RecursionError) as error:
        raise UserError(f"--request: {error}") from None


def rank_users(
    settings: Settings, request: ScoringRequest, users: Path | None, layout: Layout, out: Path
) -> None:
    if users and users.resolve() == out.resolve():
        raise UserError("--out would replace the file of --users. Choose another name")
    with connect() as db:
        if users:
            table = read_users(db, users, layout, features=())
            stderr.print(f"{named(users)}: {table.summary()}")
            source, lack = table.name, f"{named(users)} lists no users"
        else:
            source, lack = (
                "stored",
                f"{asyncio.run(_list_stored_users(db, settings))} holds no users: {REMEDY}",
            )
        db.execute(f"CREATE TABLE wanted AS SELECT DISTINCT user_id FROM {source} ORDER BY 1")
        [(count,)] = db.execute("SELECT count(*) FROM wanted").fetchall()
        if not count:
            raise UserError(lack)
        if users and request.past is None:
            _check_known(db, settings, count)
        rows = write_rankings(out, _rankings(settings, request, db, count))
    print(f"wrote {counted(rows, 'row')} for {counted(count, 'user')} to {out}")


def _check_known(db: Database, settings: Settings, count: int) -> None:
    """Users without events all get one list, so if they are the most, the ids or the store are wrong."""
    place = asyncio.run(_list_stored_users(db, settings))
    query = "SELECT count(*), min(user_id) FROM wanted ANTI JOIN stored USING (user_id)"
    [(lacking, example)] = db.execute(query).fetchall()
    fault = f"{place} has no events for {lacking:,} of {counted(count, 'user')}, such as {example!r}"
    if 2 * lacking > count:
        raise UserError(
            f"""{fault}: {REMEDY}, and the ids. If they are new, pass --request '{{"history": []}}'"""
        )
    if lacking:
        stderr.print(f"{fault}. They get the list of a new user")


async def _list_stored_users(db: Database, settings: Settings) -> str:
    """Into the table `stored`. Returns the store's name, for messages."""
    db.execute("CREATE TABLE stored (user_id VARCHAR)")
    async with open_store(settings.store, settings.store_options()) as store:
        async for users in store.all_users():
            # As JSON, because DuckDB binds Python values far more slowly than it parses.
            db.execute(
                """INSERT INTO stored SELECT unnest(from_json(?, '["VARCHAR"]'))""",
                [orjson.dumps(users).decode()],
            )
        return place_of(store)


def _rankings(settings: Settings, request: ScoringRequest, db: Database, count: int) -> Iterator[bytes]:
    """In the users' order. Only a few tasks are under way at once, which bounds the memory."""
    workers = min(settings.workers, -(-count // USERS_PER_TASK))
    db.execute("FROM wanted")
    tasks = iter(lambda: [user_id for (user_id,) in db.fetchmany(USERS_PER_TASK)], [])
    under_way: deque[Future[bytes]] = deque()
    context = multiprocessing.get_context("spawn")  # DuckDB's threads would not survive a fork
    with ProcessPoolExecutor(workers, context, _follow_parent) as pool, progress_bar() as progress:
        bar = progress.add_task("users", total=count)
        for start in range(0, count, USERS_PER_TASK):
            for users in itertools.islice(tasks, 2 * workers - len(under_way)):
                under_way.append(pool.submit(_rank, settings, request, users))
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


def _rank(settings: Settings, request: ScoringRequest, users: list[str]) -> bytes:
    """A line of JSON for each user."""
    runner, service = _open(settings)

    async def lines() -> bytes:
        ranked = []
        for user_id in users:
            own = replace(request, user_id=user_id)
            answer = (await answer_page(service, own, Caller(perf_counter()), request_id="")).answer
            if mistyped := [item for item in answer.unknown_items if item in request.pinned]:
                raise UserError(f"--request pins {mistyped[0]!r}, which is not in the catalogue")
            ranked.append({"user_id": user_id, "items": answer.items, "scores": answer.scores})
        return b"".join(orjson.dumps(each, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n" for each in ranked)

    try:
        return runner.run(lines())
    except Refusal as refusal:
        raise UserError(str(refusal)) from None
