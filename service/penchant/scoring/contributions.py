"""Why an item has its score: how far its log-odds fall when the model is asked again without one thing.

Attention cannot tell that. It shows where a network looked, whether or not anything came of it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from penchant.bundles.bundle import Card
from penchant.records.item_values import features_of
from penchant.records.names import column_name
from penchant.records.timestamps import now_ms
from penchant.scoring.query import Answer, Contributions, Query

MOST_WORK = 3_000_000_000  # multiply-adds, about a tenth of a second, for leaving out events
WORK_PER_PASS = 10_000_000  # beside the model's own
FEWEST_RUNS = 4

Ask = Callable[[Query], Answer]


def parts_of(card: Card) -> list[str]:
    """The category and the text are each a group of signals and a feature, which are left out together."""
    features = (*card.given_item_features, *card.context_features, *card.candidate_features)
    parts = ["sequence", *(feature.name for feature in features)]
    if card.signals:
        parts += ["user", "pair", "item", "audience", *(["goal"] if card.goals else [])]
    optional = {"text": card.text, "popularity": card.popularity_prior, "profile": card.user_features}
    return list(dict.fromkeys([*parts, *(part for part, is_there in optional.items() if is_there)]))


def contributions_to(answer: Answer, query: Query, card: Card, ask: Ask, work: int) -> Contributions:
    """work: of scoring the answer's items once. Past a limit, runs of events go together and share evenly."""
    whole = Query(query.user_id, answer.items, query.history, query.context, activity=query.activity)
    whole.timestamp = query.timestamp or now_ms()
    read = {feature.name for feature in card.candidate_features}
    whole.features = {name: values for name, values in query.features.items() if name in read}
    if query.k is not None:
        whole.features = features_of(answer.items, whole.features, query.candidates or ())
    logits = log_odds(ask(whole))
    parts = {part: logits - log_odds(ask(without(part, whole))) for part in parts_of(card)}

    places = places_of(answer.history, query.history)
    history = np.zeros((len(logits), len(places)))
    if len(places):
        for steps in np.array_split(np.arange(len(places)), runs_for(len(places), work)):
            fall = logits - log_odds(ask(_without_events(places[steps], whole)))
            history[:, steps] = fall[:, None] / len(steps)
    return Contributions(parts, history)


def runs_for(steps: int, work: int) -> int:
    return min(steps, max(FEWEST_RUNS, MOST_WORK // (work + WORK_PER_PASS)))


def without(part: str, query: Query) -> Query:
    return replace(
        query,
        user_id="" if part == "profile" else query.user_id,
        context={name: value for name, value in (query.context or {}).items() if column_name(name) != part},
        features={name: values for name, values in query.features.items() if name != part},
        without=part,
    )


def log_odds(answer: Answer) -> np.ndarray:
    scores = answer.scores.astype(float).clip(max=1 - 1e-7)
    return np.log(scores / (1 - scores))


def places_of(steps: Sequence[str], history: Sequence[str]) -> np.ndarray:
    """Where each step that a model read lies in the history, whose events of one time it may reorder."""
    places = defaultdict(list)
    for place, item in enumerate(history):
        places[item].append(place)
    return np.array([places[item].pop() for item in reversed(list(steps))][::-1], int)


def _without_events(places: np.ndarray, query: Query) -> Query:
    kept = np.delete(np.arange(len(query.history)), places).tolist()
    activity = query.activity and query.activity._replace(
        behaviors=[query.activity.behaviors[at] for at in kept], times=np.asarray(query.activity.times)[kept]
    )
    return replace(query, history=[query.history[at] for at in kept], activity=activity)
