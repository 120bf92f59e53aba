import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from penchant.files.database import connect, literal
from penchant.simulation import Shop, write


def test_a_seed_fixes_the_data():
    first, again, other = (Shop(seed=seed).events(5000)["item_id"] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).mean() > 0.9


@pytest.mark.parametrize(
    ("users", "items", "count"), [(1, 1, 5), (7, 13, 0), (50, 5, 20), (30, 25_001, 3000)]
)
def test_any_size_gives_real_ids_and_untied_times(users, items, count):
    shop = Shop(users, items)
    for log in (shop.events(count), shop.impressions(count)):
        assert {len(column) for column in log.values()} == {count}
        assert set(log["user_id"]) <= set(range(users))
        assert set(log["item_id"]) <= set(range(items))
        assert (np.diff(log["timestamp"])[np.diff(log["user_id"]) == 0] > 0).all()
    assert len(set(shop.catalogue()["category"])) == shop.categories


def test_titles_tell_items_apart():
    assert len(set(Shop(items=2000).catalogue()["title"])) == 2000


def test_the_last_item_foretells_the_next():
    shop = Shop()
    items = shop.events(20_000)["item_id"]
    category = shop.catalogue()["category"][items]
    assert 0.6 < (category[1:] == category[:-1]).mean() < 0.9
    assert (np.diff(items) == shop.categories).mean() > 0.2


def test_clicks_follow_the_stated_rates_and_the_context():
    log = Shop().impressions(100_000)
    for placement in ("top", "side", "footer"):
        shown = log["placement"] == placement
        assert log["label"][shown].mean() == pytest.approx(log["click_rate"][shown].mean(), abs=0.01)
    assert (
        log["label"][log["placement"] == "top"].mean() > 2 * log["label"][log["placement"] == "footer"].mean()
    )
    assert roc_auc_score(log["label"], log["click_rate"]) > 0.75


def test_an_item_that_was_passed_over_is_clicked_less():
    log = Shop(users=300).pages(10_000)
    order = np.lexsort((log["timestamp"], log["item_id"], log["user_id"]))
    user, item, time, label = (log[name][order] for name in ("user_id", "item_id", "timestamp", "label"))
    same_pair = (np.diff(user) == 0) & (np.diff(item) == 0)
    assert (np.diff(time)[same_pair] > 0).all()
    passed_over = same_pair & (np.diff(time) == 60_000) & (label[:-1] == 0)
    assert label[1:][passed_over].mean() < 0.5 * label[1:][~same_pair].mean()
    assert label.mean() == pytest.approx(log["click_rate"].mean(), abs=0.01)


def test_purchases_follow_clicks_and_dear_items_sell_less_but_earn_more():
    shop = Shop()
    log = shop.impressions(100_000)
    clicked, bought = log["item_id"][log["label"] == 1], shop.purchases(log)
    assert len(bought["value"]) == pytest.approx(shop.conversion_rates()[clicked].sum(), rel=0.05)
    dear_clicks, dear = shop.prices()[clicked] > 25, bought["value"] > 25
    assert dear.mean() < dear_clicks.mean() < bought["value"][dear].sum() / bought["value"].sum()


@pytest.mark.parametrize("name", ["it's.csv", "log.parquet"])
def test_a_written_log_reads_back(tmp_path, name):
    log = Shop().impressions(500)
    with connect() as db:
        rows = db.sql(f"SELECT item_id, placement FROM {literal(str(write(tmp_path / name, log)))}")
        assert rows.fetchall() == list(zip(log["item_id"].tolist(), log["placement"].tolist(), strict=True))
