"""What training reads: histories by the rule that serving follows, and legal negatives."""

import asyncio
import random as pyrandom

import numpy as np
import pytest

from penchant.bundles.bundle import Card
from penchant.bundles.steps import steps_of
from penchant.catalogue.vocabulary import PADDING, RESERVED
from penchant.records.history import Activity, Event, HistoryRule
from penchant.stores import open_store
from penchant.stores.reading import events_of
from penchant_train.data.batches import serving_batches, training_batches
from penchant_train.data.labels import labels_of
from penchant_train.models.attention import MASKED
from penchant_train.training.losses import NextItemTerm
from support.datasets import dataset_of, objective_for, write_csv

EPOCH = 1_700_000_000
HEADER = ("user_id", "item_id", "timestamp", "behavior", "label")
RULE = HistoryRule(5, ("buy", "pv"), window=512)


def untidy_log(seed):
    """Out of order, with ties, repeats, non-clicks, and ids that sort oddly as text."""
    random = pyrandom.Random(seed)
    items = ["1", "10", "9", "a", "a b", "ab", "Z", "é"]
    rows = [
        (
            f"u{random.randrange(6)}",
            random.choice(items),
            EPOCH + random.randrange(25),
            random.choice(["pv", "buy", "cart", ""]),
            int(random.random() < 0.8),
        )
        for _ in range(260)
    ]
    return rows + random.sample(rows, 40)


def steps_read(events):
    activity = Activity([event.behavior for event in events], [event.timestamp for event in events])
    card = Card(kind="dien", history=RULE, labels="sampled")
    return steps_of([event.item_id for event in events], activity, card)[0]


async def served_histories(url, rows):
    """What the store gives for each user just before each moment of the log."""
    histories = {}
    async with open_store(url) as store:
        for moment in sorted({row[2] for row in rows}):
            now = [row for row in rows if row[2] == moment]
            for user in {row[0] for row in now}:
                histories[user, moment * 1000] = steps_read(
                    [event for event in await events_of(store, user) if RULE.keeps(event.behavior)]
                )
            await store.add([Event(u, at * 1000, item, kind) for u, item, at, kind, label in now if label])
    return histories


def histories_in(batches, dataset):
    for batch in batches:
        for window, reader in zip(*batch.live.nonzero(), strict=True):
            target, rows = (
                batch.targets[window, reader],
                batch.history[window, : batch.length[window, reader]],
            )
            key = dataset.users.vocabulary.id_at(batch.users[window]), dataset.timestamp[target]
            yield target, key, [dataset.items.vocabulary.id_at(row) for row in rows]


@pytest.mark.parametrize("seed", range(3))
def test_training_batches_follow_the_rule_of_serving(tmp_path, store_url, seed):
    rows = untidy_log(seed)
    served = asyncio.run(served_histories(store_url, rows))
    dataset = dataset_of(tmp_path, rows, HEADER, behaviors=RULE.behaviors)
    targets = np.arange(len(dataset.item))
    assert dataset.shown.sum() == len({row[:3] for row in rows})

    for _, key, history in histories_in(serving_batches(dataset, targets, RULE.length, 16), dataset):
        assert history == served[key]

    batches = training_batches(dataset, targets, RULE.length, 16, np.random.default_rng(seed))
    trained = list(histories_in(batches, dataset))
    assert sorted(target for target, _, _ in trained) == list(targets)
    for _, key, history in trained:
        assert history == served[key][len(served[key]) - len(history) :]
        assert history or not served[key]
    assert {len(history) for _, _, history in trained} == set(range(RULE.length + 1))


def test_a_click_sent_twice_is_one_event(tmp_path):
    rows = [("u", "a", EPOCH), ("u", "a", EPOCH + 1)] * 3
    assert len(dataset_of(tmp_path, rows).item) == 2


def test_impressions_of_one_day_all_count_towards_the_rate(tmp_path):
    dataset = dataset_of(tmp_path, [("u", "a", "2025-01-31", "", int(at < 2)) for at in range(10)], HEADER)
    assert (dataset.clicked[dataset.shown].mean(), len(dataset.history)) == (0.2, 2)


def test_an_attribute_in_the_log_comes_from_before_any_click(tmp_path):
    rows = [
        ("u", "a", EPOCH, 0, ""),
        ("u", "a", EPOCH + 1, 1, "only-when-clicked"),
        ("u", "b", EPOCH, 1, "toys"),
    ]
    titles = write_csv(tmp_path / "items.csv", [("a", "A"), ("b", "B")], ("item_id", "title"))
    items = dataset_of(tmp_path, rows, (*HEADER[:3], "label", "category"), items=titles).items
    assert [items.attributes_at(row) for row in items.vocabulary.rows(["a", "b"])] == [
        {"title": "A"},
        {"title": "B", "category": "toys"},
    ]


@pytest.mark.parametrize("labelled", [False, True])
def test_one_user_gives_a_validation_set_whatever_the_seed(tmp_path, labelled):
    rows = [("u", f"i{at % 13}", EPOCH + at, "", int(not labelled or at % 3 == 0)) for at in range(2000)]
    dataset = dataset_of(tmp_path, rows, HEADER)
    assert all(
        len(labels_of(dataset).split(False, np.random.default_rng(seed))[1]) >= 40 for seed in range(5)
    )


def test_without_repeats_a_users_own_items_are_no_shared_negatives(growing):
    objective, random = objective_for(growing, repeats=False), np.random.default_rng(0)
    [batch] = training_batches(growing, np.arange(len(growing.item)), 5, 10_000, random)
    shared = np.arange(RESERVED, growing.items.vocabulary.size)
    own = [np.isin(shared, growing.item[growing.user == user]) for user in batch.users]
    assert (objective.picked(batch, shared) == own).all()


def test_a_long_run_of_ties_does_not_make_a_huge_batch(tmp_path):
    rows = [("u", f"i{item}", EPOCH) for item in range(1000)]
    dataset = dataset_of(tmp_path, rows)
    batches = training_batches(dataset, np.arange(1000), 20, 128, np.random.default_rng(0))
    assert max(batch.live.size for batch in batches) <= 256
    assert all((batch.history == PADDING).all() for batch in batches)


@pytest.fixture
def growing(tmp_path):
    """A catalogue that gains an item every ten events."""
    random = pyrandom.Random(0)
    return dataset_of(
        tmp_path, [(f"u{at % 7}", f"i{random.randint(0, at // 10)}", EPOCH + at) for at in range(200)]
    )


def test_a_negative_is_never_padding_the_true_item_or_from_the_future(growing):
    targets = np.arange(len(growing.item))
    rows, legal = objective_for(growing).negatives.for_each(targets, 200, np.random.default_rng(0))
    existed = growing.first_seen[None] <= growing.timestamp[:, None]
    assert (legal == (existed.sum(1) > 1)).all() and not legal.all()
    for target in targets[legal]:
        assert rows[target].min() >= RESERVED
        assert growing.item[target] not in rows[target]
        assert existed[target, rows[target]].all()


def test_shared_negatives_are_masked_exactly_where_they_are_illegal(growing):
    objective, random = objective_for(growing), np.random.default_rng(0)
    [batch] = training_batches(growing, np.arange(len(growing.item)), 20, 10_000, random)
    term = NextItemTerm(objective, batch, random)
    targets, shared = batch.targets[batch.live & (batch.length > 0)], term.rows[1]
    illegal = (shared == growing.item[targets, None]) | (
        growing.first_seen[shared] > growing.timestamp[targets, None]
    )
    assert shared.min() >= RESERVED and illegal.any()
    assert ((term.offsets.numpy() == np.float32(MASKED)) == illegal).all()


def test_a_shared_negative_stands_for_its_items_clicks_on_average(growing):
    objective, random = objective_for(growing), np.random.default_rng(0)
    totals = np.zeros(len(objective.clicks_by_item))
    for _ in range(4000):
        rows, shares = objective.negatives.shared(12, random)
        totals[rows] += shares
    np.testing.assert_allclose(totals / 4000, objective.clicks_by_item, atol=0.5)


def test_only_after_a_long_history_do_the_next_items_lie_further_off(tmp_path):
    dataset = dataset_of(tmp_path, [("u", f"i{at}", EPOCH + at) for at in range(200)])
    objective, targets = objective_for(dataset), np.array([20, *[100] * 50, 199])
    rows, real = objective.following(targets, 5, 0.25, np.random.default_rng(0))
    ahead = rows - dataset.item[targets, None]
    assert ahead[0].tolist() == [0, 1, 2, 3, 4]
    assert (ahead[1:-1, 0] == 0).all() and 20 < ahead[1:-1].max() < 25
    assert real[:-1].all() and real[-1].tolist() == [True, False, False, False, False]


def test_negatives_follow_popularity_and_their_distribution_is_recorded(growing):
    objective = objective_for(growing)
    last = np.argmax(growing.timestamp)
    rows, _ = objective.negatives.for_each(np.array([last]), 50_000, np.random.default_rng(0))
    expected = objective.clicks_by_item * (np.arange(len(objective.clicks_by_item)) != growing.item[last])
    drawn = np.bincount(rows[0], minlength=len(expected)) / 50_000
    np.testing.assert_allclose(drawn, expected / expected.sum(), atol=0.006)
    most_popular = np.argmax(objective.clicks_by_item)
    assert objective.negatives.distribution()["negatives_top_1%"] == pytest.approx(drawn[most_popular])


@pytest.mark.parametrize("labelled", [False, True])
def test_validation_takes_later_rows_than_training(tmp_path, labelled):
    rows = [
        (f"u{at % 40}", f"i{at % 13}", EPOCH + at, "", int(not labelled or at % 3 == 0)) for at in range(2000)
    ]
    dataset = dataset_of(tmp_path, rows, HEADER)
    training, held = labels_of(dataset).split(False, np.random.default_rng(0))
    assert sorted([*training, *held]) == np.flatnonzero(dataset.shown if labelled else dataset.acted).tolist()
    assert len(training) + len(held) == 2000
    if labelled:
        assert dataset.timestamp[training].max() < dataset.timestamp[held].min()
    else:
        assert 0 < len(set(dataset.user[held])) < 40
    for user in set(dataset.user[held]):
        times = [dataset.timestamp[part[dataset.user[part] == user]] for part in (training, held)]
        assert times[0].max() < times[1].min()
