"""Events over HTTP: how many a second are acknowledged, and how many are counted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from penchant.reports.report import Row, Section, Table
from penchant.simulation import Shop, write
from penchant_bench.processes import PENCHANT, Command, Server, penchant, redis_server, run_to_end, serve
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.generator import Target, post
from penchant_bench.speed.runners import over_http
from penchant_bench.speed.workloads import Shape, draw_requests


def writes(fixtures: Fixtures) -> Section:
    """The server stamps each event, so every one is new."""
    users = draw_requests(fixtures.items, Shape(1, 0), fixtures.size(20_000, quick=200))
    events = [{"user_id": request.user_id, "item_id": request.history[0]} for request in users]
    last, rows = post("/v1/events?wait=true", {"events": events[:1]}), list[Row]()
    for size in 1, 100:
        messages = [
            post("/v1/events", {"events": events[at : at + size]}) for at in range(0, len(events), size)
        ]
        with _servers(fixtures) as servers:
            targets = {name: Target(server.port, messages, last) for name, server in servers.items()}
            rows += [
                {"events a request": size, "way": name}
                | {"acknowledged/s": size * row["acknowledged/s"], "counted/s": size * row["requests/s"]}
                | {"generator CPU %": row["generator CPU %"]}
                for name, row in over_http(fixtures, targets, 2.5).items()
            ]
    note = (
        f"Events of {len(users):,} users. Counted includes the wait for counting to catch up. A second owner "
        "is a server on another core, which gets no requests. SQLite waits for the disk, and this Redis "
        f"saves nothing. {fixtures.placement}"
    )
    return Section("Writing events", [Table("Events a second through /v1/events", rows, note, names=2)])


@contextmanager
def _servers(fixtures: Fixtures) -> Iterator[dict[str, Server]]:
    """Each on an empty store of its own."""
    with ExitStack() as stack:

        def start(
            store: str = "", program: Command = PENCHANT, cores: list[int] = fixtures.timed_core
        ) -> Server:
            store = store or stack.enter_context(redis_server(fixtures.other_core))
            return stack.enter_context(
                serve(_models(fixtures, *program), cores, program=program, store=store)
            )

        shared = stack.enter_context(redis_server(fixtures.other_core))
        start(shared, cores=fixtures.cores[-2:][:1])
        yield {
            "Redis": start(),
            "Redis, two owners": start(shared),
            "SQLite": start(f"sqlite:///{fixtures.new_folder() / 'store.db'}"),
            **{f"Redis, {other}": start(program=[other]) for other in fixtures.given.against},
        }


@cache
def _models(fixtures: Fixtures, *program: object) -> Path:
    """Each version of Penchant trains its own, because an older one cannot load a newer bundle."""
    folder, log = fixtures.new_folder(), Shop(users=50, items=50).impressions(2000)
    flags: Row = {"events": write(folder / "log.csv", log), "model": "dien", "epochs": 1, "device": "cpu"}
    run_to_end(penchant("train", program=program, out=folder / "models", **flags), fixtures.timed_core)
    return folder / "models"
