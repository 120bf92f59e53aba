"""Training from a file to a served bundle, on logs with a planted signal."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from penchant import Model, simulation
from penchant.bundles.repository import versions
from penchant.errors import UserError
from penchant.records.history import Item
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.export.publishing import export
from penchant_train.models.recipe import recipe_for_log
from penchant_train.models.scorer import Scorer
from penchant_train.training.pipeline import train
from penchant_train.training.trainer import Observer, fit
from support.datasets import SMALL, shop_sources, write_csv

CATEGORIES = list(simulation.GOODS)
EPOCH = 1_700_000_000


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return shop_sources(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def dataset(shop):
    torch.set_num_threads(1)
    return load_dataset(shop)


def quick(dataset, kind="dien", **choices):
    return recipe_for_log(kind, dataset, **{"epochs": 3, "batch_size": 256} | choices)


def in_category(category, count=10):
    return [str(category + len(CATEGORIES) * place) for place in range(count)]


@pytest.mark.parametrize(
    ("kind", "choices"),
    [
        *(("dien", {"evolution": evolution}) for evolution in ("augru", "scan", "agru", "aigru", "gru")),
        ("dien", {"attention": "mlp", "products": False, "width": 16, "epochs": 12}),
        ("dien", {"auxiliary_loss": "inner_product"}),
        ("widedeep", {"epochs": 12}),  # with no inner product, a network takes longer
        *((kind, {}) for kind in ("din", "rtcn", "fm", "deepfm")),
    ],
    ids=str,
)
def test_each_model_learns_that_shoppers_stay_in_a_category(dataset, kind, choices):
    scorer = fit(dataset, quick(dataset, kind, history_length=5, popularity_prior=False, **choices))
    everything = [str(item) for item in range(120)]
    scores = [scorer.score("stranger", everything, in_category(category, 4)) for category in range(12)]
    same = np.arange(120) % 12 == np.arange(12)[:, None]
    assert np.mean([roc_auc_score(*pair) for pair in zip(same, scores, strict=True)]) > 0.85


def test_lr_learns_which_items_are_clicked(tmp_path):
    random = np.random.default_rng(0)
    items = random.integers(10, size=4000)
    rows = [
        (at % 50, item, EPOCH + at, int(random.random() < 0.1 + 0.6 * (item % 2)))
        for at, item in enumerate(items)
    ]
    log = write_csv(tmp_path / "log.csv", rows, ("user_id", "item_id", "timestamp", "label"))
    model = Model.load(train(Sources(log), "lr", tmp_path)["bundle"])
    np.testing.assert_allclose(model.score("new", range(10)), [0.1, 0.7] * 5, atol=0.12)


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert one.card == other.card


@pytest.mark.parametrize("kind", ["dien", "rtcn"])
def test_a_seed_fixes_the_model_even_across_an_interruption(dataset, tmp_path, kind):
    recipe, resume, said = quick(dataset, kind, **SMALL, epochs=2), tmp_path, []

    def interrupt(share):
        if share > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(dataset, recipe, observer=Observer(advance=interrupt), resume=resume)
    other = fit(
        dataset, recipe.model_copy(update={"seed": 1}), observer=Observer(say=said.append), resume=resume
    )
    assert not any("Resuming" in line for line in said)
    resumed = fit(dataset, recipe, observer=Observer(say=said.append), resume=resume)
    assert "Resuming after epoch 1." in said and not list(resume.iterdir())
    assert_same_weights(resumed, fit(dataset, recipe))
    assert not torch.equal(other.history.ids.weight, resumed.history.ids.weight)


def test_training_stops_early_and_keeps_its_best_epoch(tmp_path):
    random = np.random.default_rng(0)
    noise = [(at % 60, random.integers(40), EPOCH + at, random.integers(2)) for at in range(1500)]
    dataset = load_dataset(
        Sources(write_csv(tmp_path / "log.csv", noise, ("user_id", "item_id", "timestamp", "label")))
    )
    scorer = fit(dataset, quick(dataset, "fm", epochs=40, patience=2, signals=False))
    assert len(scorer.epochs) == scorer.card.metrics["epoch"] + 2 < 40
    best = min(scorer.epochs, key=lambda epoch: epoch["log_loss"])
    assert scorer.card.metrics["epoch"] == best["epoch"]
    assert scorer.card.metrics["auc"] == pytest.approx(best["auc"])  # measured again, on the weights kept


def test_without_labels_training_waits_for_the_rate_to_fall_before_it_gives_up(dataset):
    assert [recipe_for_log("rtcn", dataset, epochs=epochs).patience for epochs in (3, 15)] == [4, 10]
    assert recipe_for_log("rtcn", dataset, epochs=15, patience=2).patience == 2


def test_a_loss_that_is_not_finite_publishes_nothing(shop, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        train(shop, "dien", tmp_path, learning_rate=1e30, embedding_rate=1e30, weight_decay=0, **SMALL)
    assert versions(tmp_path / "dien") == []


@pytest.fixture(scope="module", params=["dien", "rtcn"])
def trained(request, shop, tmp_path_factory):
    return train(
        shop, request.param, tmp_path_factory.mktemp("models"), epochs=3, batch_size=256, history_length=10
    )


def test_a_checkpoint_exports_to_the_same_scores(trained, tmp_path):
    scorer = Scorer.load(trained["checkpoint"])
    request = {"user_id": "3", "candidates": ["1", "2", "new"], "history": ["14", "26", "gone"]}
    expected = scorer.score(**request)
    for bundle in (trained["bundle"], export(scorer, tmp_path)):
        np.testing.assert_allclose(Model.load(bundle).score(**request), expected, atol=1e-5)


def test_the_prior_puts_best_sellers_first_for_a_stranger(trained, dataset):
    items = dataset.items.vocabulary
    counts = np.bincount(dataset.item)[items.rows(items.ids)]
    scores = Model.load(trained["bundle"]).score("stranger", items.ids)
    assert np.corrcoef(np.log(counts), np.log(scores))[0, 1] > 0.6


def test_a_new_item_ranks_by_its_category_with_no_retraining(trained):
    model = Model.load(trained["bundle"])
    model.update_items([Item("mug", {"category": "Coffee"}), Item("tent", {"category": "Camping"})])
    for liked, best in (("Coffee", "mug"), ("Camping", "tent")):
        history = in_category(CATEGORIES.index(liked), 4)
        assert model.rank("stranger", 1, candidates=["mug", "tent"], history=history)[0] == [best]
    coffee, camping = (in_category(CATEGORIES.index(name)) for name in ("Coffee", "Camping"))
    after_a_mug = model.score("stranger", coffee + camping, history=["mug"] * 2)
    assert after_a_mug[:10].mean() > after_a_mug[10:].mean()
