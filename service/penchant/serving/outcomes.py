"""The metrics of what was shown, what a model predicted of it, and what followed."""

from collections.abc import Mapping, Sequence

from penchant.records.feedback import CLICK
from penchant.records.history import Impression
from penchant.serving import metrics
from penchant.serving.model_registry import Loaded


class OutcomeMetrics:
    """The owner of a user's share tells it of each showing once, whichever worker stored that."""

    def __init__(self, serving: Mapping[str, Loaded]) -> None:
        self._serving = serving

    def shown(self, page: Impression, places: Sequence[int]) -> None:
        label = self._label(page)
        metrics.SHOWN_ITEMS.labels(label).inc(len(places))
        loaded = self._serving.get(label)
        if page.scores and loaded and loaded.model.manifest.labels == "impressions":
            metrics.PREDICTED_CLICKS.labels(label).inc(sum(page.scores[place] for place in places))

    def followed(self, page: Impression, outcome: str) -> None:
        if outcome == CLICK:
            metrics.CLICKS.labels(self._label(page)).inc()

    def _label(self, page: Impression) -> str:
        if page.model is None:
            return metrics.NO_MODEL
        return page.model if page.model in self._serving else metrics.UNKNOWN
