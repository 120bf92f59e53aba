"""Logs with clicks and non-clicks: scores must be click rates."""

from collections import defaultdict

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from penchant import Model, simulation
from penchant_train.data.loading import Sources
from penchant_train.training.pipeline import train

SHOP = simulation.Shop(users=1500, items=120)
IMPRESSIONS = 200_000


@pytest.fixture(scope="module")
def log():
    return SHOP.impressions(IMPRESSIONS)


def predict_later(log, tmp_path, kind, nonclicks_kept=1.0):
    """Train on the first 85% of the time. -> the later rows, and their scores with and without context."""
    later = log["timestamp"] > np.quantile(log["timestamp"], 0.85)
    kept = ~later & ((log["label"] == 1) | (np.random.default_rng(0).random(len(later)) < nonclicks_kept))
    sources = Sources(
        simulation.write(tmp_path / "log.parquet", {name: column[kept] for name, column in log.items()}),
        simulation.write(tmp_path / "items.csv", SHOP.catalogue()),
        context=["placement"],
    )
    model = Model.load(train(sources, kind, tmp_path, nonclicks_kept=nonclicks_kept)["bundle"], threads=1)
    assert model.manifest.labels == "impressions" and not model.manifest.popularity_prior
    histories, scores = defaultdict(list), []
    for user, item, placement, label, is_later in zip(
        *(log[name].tolist() for name in ("user_id", "item_id", "placement", "label")), later, strict=True
    ):
        if is_later:
            contexts = ({"placement": placement}, None)
            scores.append(
                [model.score(user, [item], history=histories[user], context=c)[0] for c in contexts]
            )
        if label:
            histories[user].append(str(item))
    return {name: column[later] for name, column in log.items()}, *np.array(scores).T


def calibration_error(scores, rates):
    bins = np.array_split(np.argsort(scores), 10)
    return np.mean([abs(scores[rows].mean() - rates[rows].mean()) for rows in bins])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "nonclicks_kept"),
    [
        ("dien", 1.0),
        pytest.param("rtcn", 1.0, marks=pytest.mark.exhaustive),
        pytest.param("deepfm", 0.5, marks=pytest.mark.exhaustive),
    ],
)
def test_scores_are_click_rates_on_later_data(log, tmp_path, kind, nonclicks_kept):
    later, scores, without_context = predict_later(log, tmp_path, kind, nonclicks_kept)
    ratio, error = scores.mean() / later["click_rate"].mean(), calibration_error(scores, later["click_rate"])
    aucs = [
        roc_auc_score(later["label"], values) for values in (scores, without_context, later["click_rate"])
    ]
    print(
        f"mean rate {ratio:.4f} of the truth, calibration error {error:.4f}, AUC with, without, ideal {aucs}"
    )
    assert ratio == pytest.approx(1, abs=0.03)
    assert error < 0.01
    assert aucs[0] > aucs[1] + 0.02
