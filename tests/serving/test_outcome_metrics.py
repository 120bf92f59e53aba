"""The metrics set a prediction only against what it predicts."""

import pytest

from penchant.records.delays import Delays
from penchant.records.feedback import DAY, FeedbackRule
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer
from support.apps import make_app, running

NOON = 1_772_366_400_000
NAMES = ("shown_items", "clicks", "predicted_clicks", "outcomes", "predicted_outcomes")


@pytest.fixture(scope="module")
def three_models(tmp_path_factory):
    folder, scorer = tmp_path_factory.mktemp("models"), random_scorer("deepfm")
    cards = {
        "ranks": {"labels": "sampled"},
        "clicks": {"labels": "impressions", "feedback": FeedbackRule(attribution_minutes=10)},
        "buys": {"labels": "impressions", "target": "buy", "delays": {"buy": Delays((0, DAY, DAY, DAY))}},
    }
    for name, fields in cards.items():
        scorer.card = scorer.card.model_copy(update={"feedback": FeedbackRule(), **fields})
        export(scorer, folder, name)
    return folder


def test_each_model_is_set_against_its_own_outcome(three_models, store_url, tmp_path, caplog):
    with running(make_app(three_models, tmp_path, store=store_url, store_timeout=20)) as server:

        def totals(model):
            return [server.metric(f"penchant_{name}_total", model=model) for name in NAMES]

        for model, expected in (
            ("ranks", [2, 1, 0, 0, 0]),
            ("clicks", [2, 1, 0.6, 0, 0]),
            ("buys", [2, 1, 0, 1, 0.6 / 4]),  # three in four purchases come too late to be counted
        ):
            before, user = totals(model), {"user_id": model, "timestamp": NOON}
            acts = (("a", "click"), ("a", "buy"), ("b", "dislike"))
            events = [user | {"item_id": item, "behavior": behavior} for item, behavior in acts]
            page = user | {"items": ["a", "b"], "model": model, "scores": [0.5, 0.1]}
            for _ in range(2):  # the events come first, and all is sent again
                server.post("/v1/events?wait=true", events=events)
                server.post("/v1/impressions?wait=true", impressions=[page])
            server.post(f"/v1/users/{model}-account/merge", **{"from": model})
            server.post("/v1/events?wait=true", events=[])
            assert [now - then for now, then in zip(totals(model), before, strict=True)] == pytest.approx(
                expected
            )
    [warning] = [record.message for record in caplog.records if "was trained with" in record.message]
    assert warning.startswith("clicks was trained with --clicks click --attribution-minutes 10")
