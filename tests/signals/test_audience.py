"""The audience's sums: how they add up, what one user can do to them, and what they free."""

import numpy as np
import pytest

from penchant.bundles.bundle import Card, SignalSettings
from penchant.catalogue.vocabulary import Vocabulary
from penchant.records.feedback import DAY, MINUTE
from penchant.records.history import Activity, HistoryRule
from penchant.scoring.query import Query
from penchant.scoring.signal_reader import SignalReader
from penchant.signals import MOST_REPEATS
from penchant.signals.audience import CROWD, DAILY_CLICKS, MEMORY, Audiences, Walk
from penchant.signals.counters import SPANS, TRENDING, ItemCounters, sums_of
from penchant.signals.tastes import CLICKERS, COUNT, MEAN
from penchant.signals.units import AT
from penchant.system.hashing import keys_of
from support.counting import credits_for

ITEMS = [f"i{number}" for number in range(30)]
CLICKS = 1500


def two_kinds(more=()):
    """Even users click even items, and odd users odd ones. more: further (user, item, time)"""
    random = np.random.default_rng(0)
    users = random.integers(60, size=CLICKS)
    items = [ITEMS[at] for at in 2 * random.integers(15, size=CLICKS) + users % 2]
    clicks = [*zip(users, items, range(0, CLICKS * MINUTE, MINUTE), strict=True), *more]
    users, items, times = zip(*clicks, strict=True)
    is_click = [False] * len(clicks) + [True] * len(clicks)
    return credits_for(users * 2, items * 2, times * 2, is_click)


def counted(credits):
    counters = ItemCounters()
    counters.add(*sums_of(credits))
    Walk(counters.audiences, credits).until(np.inf)
    return counters


def reader_of(counters, items=ITEMS):
    settings = SignalSettings(base_rate=0.1, floors=[[0] * SPANS] * 3)
    card = Card(kind="dien", history=HistoryRule(5, impressions=256), labels="impressions", signals=settings)
    reader = SignalReader(card, Vocabulary(items), lambda rows: np.zeros((len(rows), 4), np.int32))
    reader.counters = counters
    return reader


def test_deltas_add_up_to_one_walk_and_so_do_sums_of_them():
    credits, stepwise, later, twofold = two_kinds(), Audiences(), Audiences(), Audiences()
    credits = credits.at(credits.times < 300 * MINUTE)
    for minute in range(300):
        delta = stepwise.learn(credits, np.flatnonzero(credits.times == minute * MINUTE))
        stepwise.add(delta)
        (twofold if minute < 100 else later).add(delta)
    twofold.add(later.all())
    expected = counted(credits).audiences.all()["sums"]
    for audiences in (stepwise, twofold):
        np.testing.assert_allclose(audiences.all()["sums"], expected, rtol=1e-3, atol=1e-2)


def test_the_sums_do_not_depend_on_how_the_users_of_one_time_are_numbered():
    credits = two_kinds()
    credits = credits._replace(times=credits.times // (300 * MINUTE) * DAY)  # as in a log that has only dates
    renumbered = credits._replace(users=np.random.default_rng(0).permutation(60)[credits.users])
    first, second = (counted(each).audiences.all() for each in (credits, renumbered))
    np.testing.assert_allclose(first["sums"], second["sums"], atol=1e-4)


def test_a_user_matches_the_items_of_their_own_kind_and_a_dislike_shapes_no_taste():
    reader = reader_of(counted(two_kinds()))

    def signals(history, behaviors):
        activity = Activity(behaviors, range(len(history)), [], [])
        query = Query("u", ITEMS, history, activity=activity, timestamp=CLICKS * MINUTE)
        return reader(query, ITEMS, np.ones(len(ITEMS), np.intp)).signals

    found = signals(["i0", "i2"], ["", "click"])[:, AT.audience_clickers]
    assert found[::2].min() > 0 > found[1::2].max()
    np.testing.assert_array_equal(
        signals(["i0", "i2", "i1"], ["", "click", "dislike"])[:, AT.audience_clickers], found
    )


def test_one_users_part_is_capped():
    start = CLICKS * MINUTE
    bot = [(999, f"spam{click % 500}", start + click // 10) for click in range(5000)]
    before, after = (counted(two_kinds(more)).audiences.all() for more in ([], bot))

    def count(rows, key, lane):
        return rows["sums"][(rows["key"] == key) & (rows["lane"] == lane), COUNT].sum()

    assert count(after, keys_of(["spam7"])[0], CLICKERS) == pytest.approx(MOST_REPEATS, rel=0.01)
    room_left = (MEMORY - count(after, CROWD, MEAN)) / (MEMORY - count(before, CROWD, MEAN))
    assert 1 - DAILY_CLICKS / MEMORY < room_left < 1


def test_a_new_item_reaches_the_shortlists_of_its_own_kind_only():
    end = CLICKS * MINUTE
    busier = [(1000 + 20 * item + user, f"hot{item}", end) for item in range(TRENDING) for user in range(20)]
    reader = reader_of(
        counted(two_kinds([*busier, *((user, "new", end - 1) for user in range(0, 20, 2))])), ["new"]
    )
    [new] = Vocabulary(["new"]).rows(["new"])
    assert new in reader.favoured(Query(history=ITEMS[0:10:2]))
    assert new not in reader.favoured(Query(history=ITEMS[1:10:2]))


def test_an_idle_items_audience_is_freed():
    counters = counted(two_kinds([(0, "i0", 100 * DAY)]))
    kept = counters.audiences.tastes(keys_of(["i0"]))
    counters.forget_idle()
    assert len(counters.audiences) == 1 and kept.any()
    np.testing.assert_array_equal(counters.audiences.tastes(keys_of(["i0"])), kept)
