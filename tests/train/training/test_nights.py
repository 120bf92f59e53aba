"""Nightly warm starts on logs that have gone wrong."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from penchant import Model
from penchant.records.feedback import DAY, HOUR
from penchant.stores.deletions import Deletions
from penchant_train.data.arrivals import end_of, recorded_shares
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.evaluation.replay import replay
from penchant_train.export.publishing import export
from penchant_train.models.scorer import Scorer
from penchant_train.training.pipeline import train
from support.datasets import write_csv
from support.impression_logs import EPOCH, HEADER, pages, with_labels, write_log
from support.stores import BlockingStore

PAGES_A_DAY = 240
WARM = "train --from models/lr --events log.csv"


def day(number):
    rows = pages(number * PAGES_A_DAY, (number + 1) * PAGES_A_DAY)
    return [(user, item, EPOCH + (time - EPOCH) * 6, *rest) for user, item, time, *rest in rows]


def broken(rows):
    kept = np.random.default_rng(0).random(len(rows)) < 0.2
    return with_labels(rows, kept & [bool(row[3]) for row in rows])


PAST = day(0) + day(1) + day(2)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    train(Sources(write_log(folder / "log.csv", PAST)), "lr", folder / "models", epochs=2)
    return folder / "models"


@pytest.fixture
def night(penchant, first, tmp_path):
    shutil.copytree(first, tmp_path / "models")

    def night(rows, line=WARM):
        write_log(tmp_path / "log.csv", rows)
        return penchant(line)

    return night


@pytest.fixture
def stored_night(night, penchant, store_url):
    """The manual's nightly lines, once the day's rows are in the store."""

    def stored_night(rows):
        assert night(rows, f"ingest log.csv --store {store_url}").code == 0
        assert penchant(f"dump --out log.parquet --items items.jsonl --store {store_url}").code == 0
        return penchant("train --from models/lr --events log.parquet --items items.jsonl")  # which is empty

    return stored_night


def test_nights_go_on_learning_after_an_event_stamped_ahead(stored_night):
    ahead = ("u1", "i1", day(3)[-1][2] + 23 * 3600, 1, "desk")
    for rows, new in ((PAST + day(3) + [ahead], "1,201"), (day(4), "1,200")):
        done = stored_night(rows)
        assert done.code == 0 and f"with {new} new rows" in done.err and "came late" not in done.err


def test_rows_that_arrive_late_are_learned_once(stored_night):
    late = [(user, "late", time + 1, 1, device) for user, _, time, _, device in day(2)[::20]]
    done = stored_night(PAST + late + day(3))
    assert "1,260 new rows" in done.err and "60 of them are earlier" in done.err
    assert np.subtract(*Model.load("models/lr").score("u1", ["late", "never seen"])) > 0
    assert "with 0 new rows" in stored_night(late).err


def test_a_broken_tracker_is_held_until_it_is_mended(stored_night, tmp_path):
    done = stored_night(PAST + broken(day(3)))
    assert done.code == 3 and "click scores on the same pages have fallen" in done.err
    done = stored_night(day(4))
    assert done.code == 0 and "lost many of their clicks" in done.err
    log = load_dataset(Sources(write_log(tmp_path / "later.csv", PAST + broken(day(3)) + day(4) + day(5))))
    rows = np.flatnonzero(log.shown & (log.timestamp >= day(5)[0][2] * 1000))
    scores = replay(Model.load("models/lr"), log, rows)
    assert scores.mean() == pytest.approx(log.clicked[rows].mean(), rel=0.12)


def test_a_tracker_that_loses_every_click_is_held_too(night):
    done = night(PAST + with_labels(day(3), [0] * len(day(3))))
    assert done.code == 3 and "the new rows have 0 click events" in done.err


def test_a_real_fall_passes_once_it_is_promoted(night, penchant):
    assert night(PAST + broken(day(3))).code == 3
    assert penchant("promote models/lr/2").code == 0
    assert night(PAST + broken(day(3) + day(4) + day(5))).code == 0


def test_an_older_model_counts_any_event_as_a_click_until_the_clicks_are_named(night, penchant, tmp_path):
    old = Scorer.load(Path("models/lr/checkpoints/1.pt"))
    old.card.feedback = old.learned = None
    old.save(tmp_path / "old.pt")
    export(old, Path("models"), force=True, checkpoint=tmp_path / "old.pt")
    rows = PAST + day(3) + day(4)
    events = [(*row[:3], ("tap", "save")[at % 5 == 0]) for at, row in enumerate(rows) if row[3]]
    for number, flags, clicks in ((3, "", None), (4, "--clicks tap", ("tap",))):
        until = day(number)[-1][2]
        write_csv(
            tmp_path / "events.csv", [row for row in events if row[2] <= until], (*HEADER[:3], "behavior")
        )
        shown = with_labels(rows, [0] * len(rows))[: (number + 1) * len(day(0))]
        done = night(shown, f"{WARM} --events events.csv {flags}")
        assert done.code == 0 and "1,200 new rows" in done.err
        assert Model.load("models/lr").manifest.predicted_behaviors == clicks


def test_a_deleted_user_leaves_the_model_even_if_the_dump_is_only_the_newer_part(
    penchant, tmp_path, store_url
):
    train(
        Sources(write_log(tmp_path / "old.csv", day(0))), "rtcn", tmp_path / "models", epochs=1, signals=False
    )
    write_log(tmp_path / "new.csv", [row for row in day(1) if row[0] not in ("u1", "u2")])
    assert penchant(f"ingest new.csv --store {store_url}").code == 0
    with BlockingStore(store_url) as store:
        store.run(Deletions(store.store).remember([("u1", day(1)[0][2] * 1000)], []))
    assert penchant(f"dump --out log.parquet --store {store_url}").code == 0
    made = penchant("train --from models/rtcn --events log.parquet").json
    assert {"u1", "u2"} & set(Scorer.load(Path(made["checkpoint"])).users.vocabulary.ids) == {"u2"}


def test_a_logs_end_passes_over_a_few_wrong_clocks():
    times = np.random.default_rng(0).integers(10 * DAY, size=20_000)
    assert end_of(times) == end_of(np.r_[times, [10 * DAY + 23 * HOUR] * 3, 400 * DAY]) == times.max()
    assert end_of(np.array([1, 2, DAY])) == DAY


@pytest.mark.parametrize(
    ("rates", "shares"),
    [([5, 1, 5, 5], [1, 0.2, 1, 1]), ([1, 5, 5, 5], [1] * 4), ([9, 5, 5, 4], [1] * 4)],
    ids=["mended", "still-broken", "sale"],
)
def test_only_a_day_that_has_recovered_counts_as_partly_lost(rates, shares):
    days, outcomes = np.arange(4).repeat(1000), np.tile(np.arange(1000) % 10, 4) < np.repeat(rates, 1000)
    np.testing.assert_allclose(recorded_shares(days * DAY, outcomes, np.ones(4000))[::1000], shares)
