"""A model's counters and window follow its own clicks, target, behaviours and goals."""

import numpy as np
import pytest

from penchant.bundles.bundle import Card, SignalSettings
from penchant.catalogue.vocabulary import Vocabulary
from penchant.records.feedback import HOUR, FeedbackRule
from penchant.records.history import Activity, HistoryRule
from penchant.scoring.query import Query
from penchant.scoring.signal_reader import SignalReader
from penchant.signals.counters import SPANS, add_credits, empty_records, sums_of
from penchant.signals.credits import NO_BEHAVIOR, LogRows, credits_of
from penchant.signals.outcomes import Outcomes
from penchant.signals.units import in_plain_units
from penchant.system.hashing import keys_of

NOW = 1_700_000_000_000
#: Twenty users were shown the item "a", and the first so many of them did each of these.
DONE = {None: 20, "click": 3, "dislike": 8, "buy": 1}
NEW = {"feedback": FeedbackRule()}
CASES = {  # the card, and then the clicks and the events that it counts
    "released": ({}, 8, 8),
    "clicks": (NEW, 3, 3),
    "a target": (NEW | {"target": "buy"}, 1, 4),
    "one behaviour": ({"feedback": FeedbackRule(("buy",)), "behaviors": ("buy",)}, 1, 1),
    "goals": (NEW | {"goals": ("buy", "dislike")}, 3, 3),
}


def credits(spacing=0):
    rows = [(user, name) for name, users in DONE.items() for user in range(users)]
    users = np.array([user for user, _ in rows])
    behaviors = np.array([keys_of([name])[0] if name else NO_BEHAVIOR for _, name in rows])
    log = LogRows(users, keys_of(["a"] * len(rows)), NOW - spacing * users, behaviors, 0 * users)
    return credits_of(log, FeedbackRule()).credits


def card_of(behaviors=None, **fields):
    settings = SignalSettings(base_rate=0.2, floors=[[0] * SPANS] * 3)
    rule = HistoryRule(5, behaviors, impressions=256)
    return Card(kind="dien", history=rule, labels="impressions", signals=settings, **fields)


def reader_of(card, counted):
    reader = SignalReader(card, Vocabulary([]), lambda rows: np.zeros((len(rows), 4), np.int32))
    reader.counters.add(*sums_of(counted))
    return reader


def signals_of(fields):
    """For a user who was shown two items, and disliked one."""
    activity = Activity(["dislike"], [NOW], ["b", "c"], [NOW, NOW])
    query = Query("u", ["a"], ["b"], activity=activity, timestamp=NOW)
    return in_plain_units(reader_of(card_of(**fields), credits())(query, ["a"], np.ones(1, np.intp)).signals)[
        0
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_model_counts_only_its_own_behaviours(case):
    fields, clicks, events = CASES[case]
    found = signals_of(fields)
    assert found["item_rate_1d"] == pytest.approx((clicks + 5 * 0.2) / 25, rel=1e-3)
    assert found["item_share_1d"] == pytest.approx((events + 0.1) / (events + 10), rel=1e-3)
    assert found["user_rate"] == pytest.approx(((case == "released") + 5 * 0.2) / 7, rel=1e-3)


def test_each_goal_has_its_own_signals():
    found = signals_of(CASES["goals"][0])
    assert found["goal_2_item_rate"] == pytest.approx((8 + 5 * 9 / 30) / 25, rel=1e-3)
    assert (found["goal_1_user_share"], found["goal_2_user_share"]) == pytest.approx((0.05, 0.55))
    assert "goal_3_item_rate" not in found


@pytest.mark.parametrize("case", CASES)
def test_training_adds_up_the_records_that_a_server_reads(case):
    card, counted = card_of(**CASES[case][0]), credits(spacing=HOUR)
    additions = Outcomes(card).additions(counted)
    records = empty_records(2, additions)
    add_credits(records, 0 * additions.rows, additions.times, additions.amounts)
    served = Outcomes(card).records(reader_of(card, counted).counters, keys_of(["a"]))
    np.testing.assert_allclose(served[0], records[0])
