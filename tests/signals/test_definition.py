"""The signals against cases worked out by hand, and the counters' algebra."""

import numpy as np
import pytest

from penchant.bundles.bundle import Card, SignalSettings
from penchant.catalogue.vocabulary import Vocabulary
from penchant.records.feedback import DAY, HOUR, MINUTE
from penchant.records.history import Activity, HistoryRule
from penchant.scoring.query import Query
from penchant.scoring.signal_reader import SignalReader
from penchant.signals.counters import EMPTY, OVERALL, SPANS, ItemCounters, sums_of
from penchant.signals.units import COUNT, NAMES, UNITS, in_plain_units, put, take_logarithms
from penchant.system.hashing import keys_of
from support.counting import credits_for

NOW = 1_700_000_000_000
ITEMS = Vocabulary(["a", "b", "c"])
CATEGORIES = np.array([[0], [0], [2], [2], [3]], np.int32)  # "a" and "b" share one


def signals_of(item, history=(), activity=None, rows=(), floor=0.0):
    """rows: other users' (user, time, is_event) for the item "a"."""
    settings = SignalSettings(base_rate=0.1, floors=[[floor] * SPANS] * 3)
    card = Card(kind="dien", history=HistoryRule(5, impressions=256), labels="impressions", signals=settings)
    read = SignalReader(card, ITEMS, CATEGORIES.__getitem__)
    if rows:
        users, times, is_event = zip(*rows, strict=True)
        read.counters.add(*sums_of(credits_for(users, "a" * len(rows), times, is_event)))
    query = Query("u", [item], history, activity=activity, timestamp=NOW)
    return dict(zip(NAMES, np.exp(read(query, [item], ITEMS.rows([item])).signals[0]).tolist(), strict=True))


def odds(clicked, shown, prior):
    rate = (clicked + 5 * prior) / (shown + 5)
    return rate / (1 - rate)


def test_an_items_counts_halve_with_each_half_life():
    found = signals_of(
        "a", rows=[(user, NOW - 2 * HOUR, False) for user in range(8)] + [(0, NOW - 2 * HOUR, True)]
    )
    assert found["item_shown_2h"] == pytest.approx(1 + 4)
    assert found["item_shown_15m"] == pytest.approx(1 + 8 / 2**8)
    assert found["item_rate_2h"] == pytest.approx(odds(0.5, 4, 0.1), rel=1e-5)
    assert found["item_age"] == pytest.approx(1 + 7200, rel=1e-5)


def test_counters_below_the_trained_traffic_are_missing_and_not_zero():
    found = signals_of("a", rows=[(0, NOW - DAY, False), (0, NOW - DAY, True)], floor=1)
    assert all(np.isnan(value) for name, value in found.items() if name.startswith("item"))


def test_a_click_counts_in_a_rate_only_within_the_window_of_its_impression():
    shown = ["a", "b", "c"], [NOW - 3 * HOUR, NOW - HOUR, NOW - HOUR]
    activity = Activity(["", ""], [NOW - 2 * HOUR, NOW - 50 * MINUTE], *shown)
    found = signals_of("a", ["a", "b"], activity)
    assert found["user_rate"] == pytest.approx(odds(1, 3, 0.1), rel=1e-5)
    assert (found["pair_shown"], found["pair_events"], found["category_shown"]) == pytest.approx((1, 1, 2))
    assert found["pair_last_shown"] == pytest.approx(1 + 3 * 3600, rel=1e-5)
    assert found["category_last_event"] == pytest.approx(1 + 50 * 60, rel=1e-5)


def test_each_signal_is_explained_as_the_value_that_was_measured():
    signals, values = np.empty((1, COUNT), np.float32), np.linspace(0.1, 0.9, COUNT)
    for place in range(COUNT):
        put(signals[0], place, values[place])
    take_logarithms(signals)
    signals[0] = np.where([unit.as_logarithm for unit in UNITS.values()], signals[0], values)
    [plain] = in_plain_units(signals)
    assert list(plain) == [name + unit.suffix for name, unit in UNITS.items()]
    np.testing.assert_allclose(list(plain.values()), values, rtol=1e-3)


def test_logarithms_are_right_over_the_whole_range():
    values = np.r_[np.geomspace(1e-20, 1e20, 9999), np.nan].astype(np.float32).reshape(100, 100)
    take_logarithms(found := values.copy())
    np.testing.assert_allclose(found, np.log(values), rtol=2e-7, atol=2e-7)


def test_plain_ids_give_counts_and_no_ages():
    found = signals_of("a", ["a", "b", "a"])
    assert found["pair_events"] == pytest.approx(2)
    assert np.isnan([found["pair_last_event"], found["user_shown"], found["pair_shown"]]).all()


@pytest.mark.parametrize("seed", range(5))
def test_records_add_up_in_any_order(seed):
    random = np.random.default_rng(seed)
    pairs, times, is_event = (
        random.integers(40, size=300),
        random.integers(1, 900, size=300) * MINUTE,
        random.random(300) < 0.4,
    )
    credits, whole, total = (
        credits_for(pairs, map(str, pairs % 4), times, is_event),
        ItemCounters(),
        ItemCounters(),
    )
    whole.add(*sums_of(credits))
    part_of = random.integers(3, size=300)
    for part in range(3):
        total.add(*sums_of(credits.at(part_of == part)))
    keys = keys_of([*"0123", OVERALL])
    assert whole.take(keys)[-1].all()
    np.testing.assert_allclose(total.take(keys), whole.take(keys))


def test_the_table_keeps_every_record_as_it_grows_and_forgets():
    counters, ids = ItemCounters(), [f"i{at}" for at in range(500)]
    records = np.tile(EMPTY, (500, 1))
    records[:, 0] = np.arange(500) * DAY
    for start in range(0, 500, 7):
        counters.add(keys_of(ids[start : start + 7]), records[start : start + 7])
    np.testing.assert_array_equal(counters.take(keys_of(ids)), records)
    counters.forget_idle()
    records[:409] = EMPTY
    assert len(counters) == 91
    np.testing.assert_array_equal(counters.take(keys_of(ids)), records)
