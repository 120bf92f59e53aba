"""The metrics of what was shown, what a model predicted of it, and what followed."""

from collections.abc import Mapping, Sequence

from penchant.counting.follower import Follower
from penchant.records.feedback import CLICK
from penchant.records.history import Impression
from penchant.serving import metrics
from penchant.serving.model_registry import Loaded


class OutcomeMetrics:
    """The owner of a user's share tells it of each showing once, whichever worker stored that."""

    def __init__(self, serving: Mapping[str, Loaded], follower: Follower) -> None:
        self._serving, self._follower = serving, follower

    def shown(self, page: Impression, places: Sequence[int]) -> None:
        label = self._label(page)
        metrics.SHOWN_ITEMS.labels(label).inc(len(places))
        predictions = dict(page.goals or {})
        if page.predicts and page.scores:
            predictions[page.predicts] = page.scores
        if loaded := self._serving.get(label):
            card = loaded.model.manifest
            for outcome in predictions.keys() & {card.predicts, *card.goals}:
                # Only outcomes within the attribution window are counted, so only their share is predicted.
                prompt = float(card.arrived_share(outcome, self._follower.rule.attribution))
                predicted = prompt * sum(predictions[outcome][place] for place in places)
                if outcome == CLICK:
                    metrics.PREDICTED_CLICKS.labels(label).inc(predicted)
                else:
                    metrics.PREDICTED_OUTCOMES.labels(label, outcome).inc(predicted)
                    metrics.OUTCOMES.labels(label, outcome)  # from zero, so that it has a rate

    def followed(self, page: Impression, outcome: str) -> None:
        label = self._label(page)
        card = self._serving[label].model.manifest if label in self._serving else None
        if outcome == CLICK or (card and card.feedback and outcome in card.feedback.clicks):
            metrics.CLICKS.labels(label).inc()
        elif card and outcome in (card.predicts, *card.goals):  # a caller's own words make no label
            metrics.OUTCOMES.labels(label, outcome).inc()

    def _label(self, page: Impression) -> str:
        if page.model is None:
            return metrics.NO_MODEL
        return page.model if page.model in self._serving else metrics.UNKNOWN
