"""A run's made-up users: named so that no real user can be among them, seeded and removed through the API."""

import random
import re
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

from penchant.errors import Unavailable, UserError
from penchant_bench.load.api import Api, TooLarge
from penchant_bench.load.profile import Profile

RUN_NAME = re.compile(r"loadtest-[0-9a-f]{12}-([1-9][0-9]{0,6})")  # it ends with the number of users
ITEMS = 2000
EVENTS_A_REQUEST = 1000
DELETIONS_AT_ONCE = 8


@dataclass(frozen=True)
class Plan:
    """What every generator process must know about the run."""

    run: str
    models: list[str]
    catalogue_models: list[str]  # those that may rank their whole catalogue
    items: list[str]


def user_ids(run: str) -> list[str]:
    if not (name := RUN_NAME.fullmatch(run)):
        raise UserError(f"{run!r} is not the name of a run. Those look like loadtest-0123456789ab-1000")
    return [f"{run}-{number}" for number in range(int(name[1]))]


def make_plan(api: Api, profile: Profile) -> Plan:
    """Writes nothing."""
    run = f"loadtest-{secrets.token_hex(6)}-{profile.population}"
    served = [model["name"] for model in api.json("GET", "/v1/models")["models"]]
    models = [name.strip() for name in profile.models.split(",") if name.strip()] or served
    if unknown := [name for name in models if name not in served]:
        raise UserError(f"--models: the server has no {unknown[0]!r}. It has: {', '.join(served)}")
    api.call("GET", f"/v1/users/{run}-0/history")  # finds a key that may only score, before any seeding

    ranked = {}
    for name in served:
        with suppress(TooLarge):
            body = {"user_id": run, "model": name, "history": [], "k": min(ITEMS, 4 * max(profile.counts()))}
            ranked[name] = api.json("POST", "/v1/rank", body)["items"]
    items = next(filter(None, (ranked.get(name) for name in [*models, *served])), None)
    if items is None:
        _say("no model may rank its catalogue, so the items are made up too, and count as unknown")
    catalogue_models = [name for name in models if name in ranked]
    if "catalogue" in profile.weights() and not catalogue_models:
        raise UserError("--mix: none of these models may rank its whole catalogue. Leave that kind out")
    return Plan(run, models, catalogue_models, items or [f"loadtest-item-{item}" for item in range(ITEMS)])


def seed(api: Api, plan: Plan, profile: Profile) -> None:
    _say(f"seeding {profile.population:,} made-up users for the run {plan.run}")
    events = _events(plan, profile.history)
    while batch := list(islice(events, EVENTS_A_REQUEST)):
        with uninterrupted():  # an abandoned batch could be stored after its users' removal
            api.call("POST", "/v1/events", {"events": batch})


def _events(plan: Plan, history: int) -> Iterator[dict[str, object]]:
    now = int(time.time())
    for user_id in user_ids(plan.run):
        for age, item_id in enumerate(random.choices(plan.items, k=history), 1):
            yield {"user_id": user_id, "item_id": item_id, "timestamp": now - age}


def remove(api: Api, run: str) -> None:
    users = user_ids(run)
    _say(f"removing the {len(users):,} made-up users")
    try:
        with uninterrupted(), ThreadPoolExecutor(DELETIONS_AT_ONCE) as pool:
            for start in range(0, len(users), 1000):  # in parts, so that few futures wait at once
                paths = [f"/v1/users/{user}" for user in users[start : start + 1000]]
                list(pool.map(lambda path: api.call("DELETE", path), paths))
    except Unavailable as error:
        raise Unavailable(
            f"{error}. Made-up users may be left. Later, run: penchant load {api.url} --remove {run}"
        ) from None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays SIGINT, SIGTERM and SIGHUP until the block ends."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
