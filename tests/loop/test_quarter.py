"""A quarter in the life of a site, through the public routes and commands alone."""

import shutil
from itertools import groupby
from pathlib import Path

import pytest

from penchant.records.feedback import HOUR
from support.apps import client_of, make_app, running
from support.bundles import publish_random
from support.sites import PAGE_SIZE, Site

DAYS, USERS = 91, 4000
UNKNOWN = "not known yet"
IN_2020 = 1_577_836_800_000

# `twin` is always a copy of `main`. The other two models have random weights.
SPLITS = {  # from each day on
    7: "first=90,main=10",
    14: "first=50,main=50",  # a ramp
    28: "main=80,twin=20",
    42: "main=50,poor=50",
    49: "main=80,twin=20",  # resumed
    63: "main=100",
}
TRUTH = {  # newest first
    "main=80,twin=20": ("twin", UNKNOWN, "main"),
    "main=50,poor=50": ("poor", "worse", "main"),
    "first=50,main=50": ("main", "better", "first"),
    "first=90,main=10": ("main", "better", "first"),
}
SALE, OUTAGE = range(42, 49), 70
BUSY = range(69, 73)  # enough pages for a night to learn from one day's
NIGHTS = (13, 27, 41, 48, 55, 69, OUTAGE, 71, 72, 90)  # after these days


def play_a_day(site, server, day):
    """Some shoppers come as a session and then log in, some clocks are wrong, and somebody leaves."""
    client, events, logins = client_of(server), [], []
    for number, (user, at, candidates) in enumerate(site.visits(200 if day in BUSY else 70)):
        visitor = f"session-{day}-{number}" if number % 25 == 0 else user
        stamp = IN_2020 if number == 7 and day % 5 == 0 else at + 23 * HOUR if number == 61 else at
        page = server.post(
            "/v1/rank", user_id=visitor, k=PAGE_SIZE, candidates=candidates, timestamp=stamp, record=True
        )
        named = {"request_id": page["request_id"]} if number % 2 else {}
        events += site.events(user, stamp, page["items"], 0.5 * (day in SALE), user_id=visitor, **named)
        logins += [(user, visitor)] * (visitor != user)
    client.add_events(events[:: 5 if day == OUTAGE else 1], wait=True)
    for user, session in logins:
        client.merge(user, session)
    client.delete_user(user)


def verdicts(penchant):
    return {
        test["test"]: (each["model"], each["verdict"], each["baseline"])
        for test in penchant("results --json").json["tests"]
        for each in test["comparisons"]
    }


def retrain(penchant, flags):
    assert penchant("dump --out log.parquet --items items.jsonl").code == 0
    night = penchant(f"train --events log.parquet --items items.jsonl {flags}")
    shutil.copytree("models/main", "models/twin", dirs_exist_ok=True, copy_function=copy_if_new)
    return night


def copy_if_new(source, target):
    """The files of a version that is serving must not be written to."""
    if not Path(target).exists():
        shutil.copy(source, target)


@pytest.mark.slow
def test_every_verdict_and_hold_of_a_quarter_is_right(penchant, tmp_path):
    site, models = Site(DAYS + 2, USERS), tmp_path / "models"
    for seed, name in enumerate(("first", "poor")):
        publish_random(models, name=name, seed=seed)
    settings = {"queue_timeout": 60, "store_timeout": 20, "poll_interval": 0.2}
    with running(make_app(models, tmp_path, **settings)) as server:
        client_of(server).put_items(site.catalogue())
        for _ in range(min(SPLITS)):
            site.show_at_random(client_of(server), 300, model="first")
    assert retrain(penchant, "--model dien --name main --out models").code == 0

    nights = {}
    for start, days in groupby(range(min(SPLITS), DAYS), lambda day: max(s for s in SPLITS if s <= day)):
        with running(make_app(models, tmp_path, split=SPLITS[start], **settings)) as server:
            for day in days:
                play_a_day(site, server, day)
                if day in NIGHTS:
                    nights[day] = retrain(penchant, "--from models/main")
                if day % 10 == 0:
                    for test, (arm, verdict, baseline) in verdicts(penchant).items():
                        assert (arm, baseline) == TRUTH[test][::2] and verdict in (TRUTH[test][1], UNKNOWN)

    assert {day: night.code for day, night in nights.items()} == {day: 3 * (day == OUTAGE) for day in NIGHTS}
    final = verdicts(penchant)
    assert list(final) == list(TRUTH)
    assert all(
        final[test] == TRUTH[test] for test in TRUTH if test != "first=90,main=10"
    )  # a week of few users
    readout = penchant("results --json").json
    assert sum(test["users_left_out"] for test in readout["tests"]) > 10
    assert [test["warnings"] for test in readout["tests"]] == [[]] * len(TRUTH)
    main = next(model for model in readout["models"] if model["model"] == "main")
    assert main["predicted_over_real"] == pytest.approx(1, abs=0.15)
