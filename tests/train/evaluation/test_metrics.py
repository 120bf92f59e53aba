"""Each metric against scikit-learn, or against a case small enough to work out on paper."""

import numpy as np
import pytest
from pytest import approx
from sklearn.metrics import average_precision_score, log_loss, ndcg_score, roc_auc_score

from penchant_train.evaluation.metrics import ClickMetrics, ListMetrics, interval, resampled


def interval_of(metrics, users, name):
    return interval([draw[name] for draw in resampled(metrics, users)])


@pytest.mark.parametrize("seed", range(5))
def test_click_metrics_match_scikit_learn_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    user, scores = random.integers(30, size=150), random.integers(1, 10, size=150) / 10
    clicked, weights = random.random(150) < scores, random.integers(3, size=30)
    mixed = [one for one in range(30) if len(set(clicked[user == one])) == 2]
    each = [roc_auc_score(clicked[user == one], scores[user == one]) for one in mixed]

    found = ClickMetrics(user, clicked, scores, True)(weights)

    assert found["AUC"] == approx(roc_auc_score(clicked, scores, sample_weight=weights[user]))
    assert found["log loss"] == approx(log_loss(clicked, scores, sample_weight=weights[user]))
    assert found["per-user AUC"] == approx(np.average(each, weights=(np.bincount(user) * weights)[mixed]))


def test_each_page_with_both_labels_counts_once():
    page, user = np.array([0, 0, 1, 1, 1, 1, 2]), np.array([0, 0, 0, 0, 0, 0, 1])
    clicked, scores = np.array([1, 0, 1, 0, 0, 0, 1], bool), np.array([0.9, 0.8, 0.2, 0.1, 0.3, 0.4, 0.9])
    found = ClickMetrics(user, clicked, scores, True, page)(np.ones(2))
    assert found["AUC within a page"] == approx((1 + 1 / 3) / 2)
    assert found["predicted over real clicks"] == approx(3.6 / 3)
    assert "AUC within a page" not in ClickMetrics(user, clicked, scores, True, np.arange(7))(np.ones(2))


def test_calibration_errors_in_opposite_directions_do_not_cancel():
    scores = np.array([0.1] * 4 + [0.9] * 4)  # the real rates are 0.25 and 0.5
    clicked = np.array([1, 0, 0, 0, 1, 1, 0, 0], bool)
    found = ClickMetrics(np.zeros(8, int), clicked, scores, True)(np.ones(1))
    assert found["calibration error"] == approx((0.15 + 0.4) / 2)


def test_scores_that_are_not_probabilities_get_no_loss_and_one_label_gets_no_auc():
    found = ClickMetrics(np.arange(2), np.ones(2, bool), np.array([7, 0]), False)(np.ones(2))
    assert list(found) == ["AUC", "per-user AUC"]
    assert np.isnan(list(found.values())).all()


def test_list_metrics_on_paper():
    # The second user wanted four items, of which two were never listed.
    found = ListMetrics([np.array([1, 4]), np.array([5, 20])], [2, 4])(np.ones(2))
    assert found == approx(
        {
            "Precision@1": (1 + 0) / 2,
            "Precision@5": (2 / 5 + 1 / 5) / 2,
            "Precision@10": (2 / 10 + 1 / 10) / 2,
            "Recall@1": (1 / 2 + 0) / 2,
            "Recall@5": (1 + 1 / 4) / 2,
            "Recall@10": (1 + 1 / 4) / 2,
            "HR@10": 1,
            "NDCG@10": np.mean(
                [
                    ndcg_score([np.isin(range(1, 41), at)], [range(40, 0, -1)], k=10)
                    for at in ([1, 4], [5, 20, 30, 40])
                ]
            ),
            "MAP": ((1 + 2 / 4) / 2 + (1 / 5 + 2 / 20) / 4) / 2,
        }
    )


def test_map_matches_scikit_learn():
    wanted = np.random.default_rng(0).random(300) < 0.1
    found = ListMetrics([np.flatnonzero(wanted) + 1], [wanted.sum()])(np.ones(1))
    assert found["MAP"] == approx(average_precision_score(wanted, -np.arange(300)))


def test_an_interval_is_as_wide_as_theory_says():
    metrics = ListMetrics([np.array([1]), np.array([2])] * 200, [1] * 400)
    margin = 1.96 * 0.5 / 400**0.5
    assert interval_of(metrics, 400, "Precision@1") == approx((0.5 - margin, 0.5 + margin), abs=0.012)


def test_repeating_a_users_rows_does_not_narrow_the_interval():
    random = np.random.default_rng(0)
    rows = np.arange(80) // 2, np.arange(80) % 2 == 0, random.random(80)
    once, often = (ClickMetrics(*(np.tile(row, times) for row in rows), True) for times in (1, 10))
    assert interval_of(often, 40, "AUC") == approx(interval_of(once, 40, "AUC"))
