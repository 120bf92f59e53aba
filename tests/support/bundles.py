"""Bundles with random weights."""

import pytest

from penchant_train.export.publishing import export
from penchant_train.models.random_weights import REFERENCE, REFERENCE_ITEMS, random_scorer


def publish_random(models, kind="dien", *, name=None, **choices):
    return export(random_scorer(kind, **choices), models, name, force=True)


def publish_click_rates(models, kind="dien", **choices):
    """As if trained on impressions, so that its scores can be weighed."""
    scorer = random_scorer(kind, **choices)
    scorer.card.labels = "impressions"
    return export(scorer, models, None, force=True)


def publish_reference(models, name=None):
    return publish_random(models, name=name, items=REFERENCE_ITEMS, **REFERENCE)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with a DIEN and an R-TCN. Shared: do not write to it."""
    folder = tmp_path_factory.mktemp("models")
    for kind in ("dien", "rtcn"):
        publish_random(folder, kind)
    return folder
