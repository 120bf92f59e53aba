import numpy as np
import pytest

from penchant import Model
from penchant.simulation import Shop, write
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.data.signals import SignalLog
from penchant_train.evaluation.replay import ServedModel, Visit, item_ids, replay, requests
from penchant_train.training.pipeline import train

HOURS = 6 * 3_600_000


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, shop = tmp_path_factory.mktemp("replay"), Shop(users=20, items=24)
    log = shop.impressions(5000)
    log["timestamp"] -= log["timestamp"] % HOURS  # so that pages form, and share their times
    items = write(folder / "items.csv", shop.catalogue())
    sources = Sources(write(folder / "log.csv", log), items, context=["placement"])
    bundle = train(sources, "lr", folder, device="cpu", epochs=1)["bundle"]
    return Model.load(bundle, threads=1), load_dataset(sources)


def test_the_replay_gives_the_signals_that_training_measures(trained):
    model, log = trained
    rows = np.flatnonzero(log.timestamp > np.quantile(log.timestamp, 0.9))
    items = model.catalogue.vocabulary.rows(item_ids(log).tolist())
    expected = SignalLog(log, model.manifest, model.catalogue.categories.take(items)).signals(
        rows, log.item[rows, None].astype(int)
    )
    served = ServedModel(model, log)
    for page in requests(log, rows):
        query = served.query(Visit.of(log, rows[page.start]), item_ids(log)[log.item[rows[page]]].tolist())
        query.explain = True
        np.testing.assert_allclose(model.answer(query).signals, expected[page, 0], atol=1e-4)


def test_a_score_does_not_depend_on_which_other_rows_are_scored(trained):
    model, log = trained
    rows = np.arange(0, len(log.user), 20)
    np.testing.assert_allclose(replay(model, log, rows)[::7], replay(model, log, rows[::7]), atol=1e-6)
    assert len(replay(model, log, rows[:0])) == 0
