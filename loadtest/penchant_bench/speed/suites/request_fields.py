"""What each field of a request, and each part of a model, adds to a small request and to a large one."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from penchant import Model
from penchant.reports.report import Row, Section, Table
from penchant.serving.scoring import MOST_SIGNAL_SETS
from penchant.simulation import Shop, write
from penchant_bench.processes import penchant, redis_server
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.generator import Target, post
from penchant_bench.speed.log_requests import LogRequests
from penchant_bench.speed.runners import Contenders, as_commands, in_process, over_http
from penchant_bench.speed.workloads import load
from penchant_train.data.loading import Sources, load_dataset

PLAIN, K, REQUESTS = "plain", 10, 64
TRAINING: dict[str, Row] = {
    PLAIN: {},
    "goals": {"goal": ["buy", "dislike"]},
    "features": {"candidate_feature": "bid"},
    "text": {"text": "title"},
}
RULES: dict[str, Row] = {
    "filter": {"filter": {"category": {"not": ["Camping"]}}},
    "weights": {"weights": {"click": "price"}},
    "boost": {"boost": [{"filter": {"category": "Hiking"}, "by": 1.5}]},
    "pin": {"pin": {"1": 0}},
    "cap": {"cap": {"category": 2}},
    "diversity": {"diversity": 0.3},
    "explore": {"explore": 2},
}
RULES["all rules"] = {name: value for rule in RULES.values() for name, value in rule.items()}


def fields(fixtures: Fixtures) -> Section:
    scoring: dict[str, Row] = {
        "explain": {"explain": True},
        "goals": {"model": "goals"},
        "features": {"model": "features"},
    }
    return _compare(fixtures, "What each field adds", {"score": scoring, "rank": RULES})


def text(fixtures: Fixtures) -> Section:
    return _compare(fixtures, "What text adds", {"score": {"text": {"model": "text"}}})


def _compare(fixtures: Fixtures, title: str, routes: Mapping[str, Mapping[str, Row]]) -> Section:
    """routes: for each, the ways to ask it, as further fields. `model` names a way to train."""
    routes = {route: {PLAIN: {}, **ways} for route, ways in routes.items()}
    names = dict.fromkeys(more.get("model", PLAIN) for ways in routes.values() for more in ways.values())
    (events, items), folder = _shop_files(fixtures), fixtures.new_folder()
    flags: Row = {
        "events": events,
        "items": items,
        "item_feature": "price",
        "model": "dien",
        "evolution": "scan",
    }
    flags |= {"epochs": 1, "device": "cpu", "out": folder}
    commands = {f"train, {name}": penchant("train", name=name, **flags, **TRAINING[name]) for name in names}
    with redis_server(fixtures.other_core) as store:
        commands["ingest"] = penchant("ingest", *events, items=items, store=store)
        setup = list(as_commands(fixtures, commands).values())
        models = {name: load(folder / name) for name in names}
        with fixtures.serve(*(folder / name for name in names), store=store) as server:
            pages = LogRequests(load_dataset(Sources(events[0])), server)
            tables = [
                Table(
                    f"/v1/{route} with Redis, and Model.{route}",
                    list(_route(fixtures, pages, models, route, ways)),
                    names=2,
                )
                for route, ways in routes.items()
            ]
    method = f"DIENs with the scan, on a simulated shop. A ranking keeps {K}. {fixtures.placement}"
    return Section(title, [*tables, Table("Setting it up", setup)], method)


def _route(
    fixtures: Fixtures, pages: LogRequests, models: Mapping[str, Model], route: str, ways: Mapping[str, Row]
) -> Iterator[Row]:
    for count in fixtures.size((20, 500, 5000), quick=(20,)):
        ways = {way: more for way, more in ways.items() if way != "explain" or count <= MOST_SIGNAL_SETS}
        usual: Row = {"model": PLAIN} | ({"k": K} if route == "rank" else {})
        bodies = [pages.body(user_id, count) | usual for user_id in pages.users[:REQUESTS]]
        bids = {"features": {"bid": np.linspace(0, 1, count).tolist()}}
        asked = {
            way: [body | more | (bids if way == "features" else {}) for body in bodies]
            for way, more in ways.items()
        }
        targets = {
            way: Target(
                pages.port, [post(f"/v1/{route}", body) for body in asked[way]], None, pages.cpu_seconds
            )
            for way in ways
        }
        calls: Contenders = {way: partial(_ask, models, route, asked[way]) for way in ways}
        timed = in_process(fixtures, calls, range(len(bodies)), 0.2 * len(ways))
        for way, row in over_http(fixtures, targets, 0.75, [PLAIN], candidates=count).items():
            yield row | {"Model ms": timed[way]["ms"]}


def _ask(models: Mapping[str, Model], method: str, bodies: list[Row], number: int) -> object:
    """A `Model` has no store, so it is handed a history."""
    body = bodies[number].copy()
    return getattr(models[body.pop("model")], method)(history=body["candidates"][:20], **body)


@cache
def _shop_files(fixtures: Fixtures) -> tuple[list[Path], Path]:
    """Pages with a bid for each item, purchases and dislikes. And the items."""
    shop, folder = (
        fixtures.size(Shop(users=500, items=6000), quick=Shop(users=60, items=40)),
        fixtures.new_folder(),
    )
    log, random = shop.pages(30 * shop.users), np.random.default_rng(0)
    log["bid"] = log.pop("click_rate") * random.lognormal(0, 1, len(log["label"]))
    disliked = (log["label"] == 0) & (random.random(len(log["label"])) < 0.05)
    dislikes = {name: log[name][disliked] for name in ("user_id", "item_id", "timestamp")}
    parts = {
        "pages": log,
        "purchases": shop.purchases(log),
        "dislikes": dislikes | {"behavior": np.full(disliked.sum(), "dislike")},
    }
    events = [write(folder / f"{name}.parquet", columns) for name, columns in parts.items()]
    return events, write(folder / "items.parquet", shop.catalogue() | {"price": shop.prices()})
