"""A shop tests ranking by revenue against ranking by clicks, through the public routes and commands alone."""

import pytest

from support.apps import client_of, make_app, running
from support.sites import PAGE_SIZE, Site

ARMS = (("clicks", None), ("revenue", {"buy": "price"}))


@pytest.mark.slow
def test_results_finds_that_ranking_by_revenue_earns_more_for_each_user(penchant, models, tmp_path):
    site = Site(days=14, users=20_000)
    with running(make_app(models, tmp_path, store_timeout=20)) as server:
        client_of(server).put_items(site.catalogue())
        for _ in range(8):
            site.show_at_random(client_of(server), 1000)
    assert penchant("dump --out log.parquet --items items.jsonl").code == 0
    trained = penchant("train --events log.parquet --items items.jsonl --model dien --goal buy --out trained")
    assert trained.code == 0, trained.err

    with running(make_app(tmp_path / "trained", tmp_path, store_timeout=20, queue_timeout=60)) as server:
        client = client_of(server)
        for _ in range(3):
            events = []
            for user, at, candidates in site.visits(1500):
                arm, weights = ARMS[user % 2]
                fields = {"candidates": candidates, "weights": weights, "timestamp": at}
                page = client.rank(user, PAGE_SIZE, record=True, test="ranking", arm=arm, **fields)
                events += site.events(user, at, page.items, request_id=page.request_id)
            client.add_events(events, wait=True)

    results = penchant("results --json --target value").json
    [comparison], model = results["comparisons"], max(results["models"], key=lambda m: len(m["predictions"]))
    assert model["predictions"]["buy"]["predicted_over_real"] == pytest.approx(1, abs=0.2)
    assert (comparison["model"], comparison["verdict"]) == ("revenue", "better")
    assert comparison["outcomes"]["click"]["verdict"] == "worse"
