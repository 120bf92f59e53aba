"""What the suites share: sizes, cores, made-up models, filled stores and servers. Each is made once."""

import asyncio
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson
import torch
from redis import Redis
from threadpoolctl import threadpool_limits

from penchant.records.history import Event
from penchant.records.timestamps import now_ms
from penchant.reports.report import Row
from penchant.reports.timing import pinned, usable_cores
from penchant.stores import StoreOptions, open_store
from penchant_bench.peers.graphs import hand_split
from penchant_bench.peers.server import KEY_PREFIX
from penchant_bench.processes import Server, http_server, link_models, redis_server, serve
from penchant_bench.speed.workloads import USERS, Request, Shape, draw_requests
from penchant_train.export.publishing import export
from penchant_train.importers.plain import scorer_from_plain
from penchant_train.importers.plain_model import PlainDien
from penchant_train.models.random_weights import REFERENCE, REFERENCE_ITEMS, random_scorer

Size = TypeVar("Size")

QUICK_SHARE = 0.02  # of each measurement's time


class Given(NamedTuple):
    """What the user brings, by the flags of these names."""

    models: Path | None = None
    events: Sequence[Path] = ()
    model: Path | None = None
    against: Sequence[Path] = ()


class Fixtures(ExitStack):
    """Inside `with`, this process runs on `timed_core`. Leaving ends every program and removes every file."""

    def __init__(self, quick: bool = False, time_factor: float = 1, given: Given | None = None) -> None:
        super().__init__()
        self.given = given or Given()
        self._quick, self._time_factor = quick, time_factor
        self.cores = usable_cores()
        self.timed_core, self.other_core = self.cores[-1:], self.cores[:1]
        self.items = [f"i{item}" for item in range(self.size(REFERENCE_ITEMS, quick=500))]
        self.reference, self.small = self.size((Shape(100, 500), Shape(20, 10)), (Shape(6, 40), Shape(3, 10)))
        self.workloads = {
            "reference": draw_requests(self.items, self.reference),
            "small": draw_requests(self.items, self.small, first_user=USERS),
        }
        self._requests = [request for requests in self.workloads.values() for request in requests]
        self.users = [request.user_id for request in self._requests]
        self.plain = cache(self._plain)
        self.plain_bundle = cache(self._plain_bundle)
        self.bundle = cache(self._bundle)

    def __enter__(self) -> "Fixtures":
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="penchant-bench-")))
        self.enter_context(pinned(self.timed_core))
        self.enter_context(threadpool_limits(1))  # threads that share one core would slow NumPy, a peer
        return self

    def size(self, full: Size, quick: Size) -> Size:
        return quick if self._quick else full

    def seconds(self, usual: float) -> float:
        return usual * self._time_factor * self.size(1, QUICK_SHARE)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @property
    def shapes(self) -> str:
        return f"Reference: {self.reference}. Small: {self.small}."

    @property
    def placement(self) -> str:
        if self.timed_core == self.other_core:
            return "Only one core was allowed, so the load generator and Redis took time from the server."
        return "Each server has one core. The load generator and Redis share another."

    def _plain(self, width: int) -> PlainDien:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(width)
            return PlainDien(len(self.users), len(self.items), width).eval()

    def _plain_bundle(self, width: int, history_length: int) -> Path:
        scorer = scorer_from_plain(self.plain(width).state_dict(), self.items, self.users, history_length)
        return export(scorer, self.new_folder(), "reference")

    def _bundle(self, kind: str = "dien", name: str = "", **choices: Any) -> Path:
        """The default recipe, set to read the whole reference history. Signals are off unless chosen."""
        usual: Row = {
            "items": len(self.items),
            "users": len(self.users),
            "history_length": self.reference.steps,
        }
        return export(random_scorer(kind, **usual | choices), self.new_folder(), name or kind)

    @property
    def reference_bundle(self) -> Path:
        return self.plain_bundle(REFERENCE["width"], self.reference.steps)

    @cached_property
    def redis(self) -> str:
        """The URL of a Redis with every workload's histories, in Penchant's form and in the peer's."""
        url = self.enter_context(redis_server(self.other_core))
        with Redis.from_url(url) as client:
            for request in self._requests:
                client.rpush(KEY_PREFIX + request.user_id, *request.history)
        return fill(url, self._requests)

    @cached_property
    def sqlite(self) -> str:
        return fill(f"sqlite:///{self.folder / 'penchant.db'}", self._requests)

    def serve(self, *bundles: Path, **settings: Any) -> AbstractContextManager[Server]:
        """On the timed core and on Redis, unless the settings say otherwise."""
        usual: Row = {"cores": self.timed_core, "store": settings.get("store") or self.redis}
        return serve(link_models(self.new_folder(), *bundles), **usual | settings)

    def serve_peer(self, with_model: bool) -> AbstractContextManager[Server]:
        command: list[object] = [sys.executable, "-m", "penchant_bench.peers.server", self.redis]
        if with_model:
            command.append(folder := self.new_folder())
            (folder / "ids.json").write_bytes(orjson.dumps({"items": self.items, "users": self.users}))
            for steps, _ in (self.reference, self.small):
                (folder / f"{steps}.onnx").write_bytes(hand_split(self.plain(REFERENCE["width"]), steps))
        return http_server(command, self.timed_core)


def fill(store_url: str, requests: Collection[Request]) -> str:
    """Store each request's history, an event a minute until now, so that its signals are live."""
    now = now_ms()
    events = [
        Event(request.user_id, now - 60_000 * (len(request.history) - step), item)
        for request in requests
        for step, item in enumerate(request.history)
    ]

    async def add() -> None:
        async with open_store(store_url, StoreOptions(timeout=60)) as store:
            await store.add(events)

    asyncio.run(add())
    return store_url
