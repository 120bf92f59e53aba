"""From a user and items' rows to logits: the sequence model, the signals' network and their blend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.bundles.steps import steps_of
from penchant.catalogue.items import Catalogue
from penchant.catalogue.vocabulary import UNKNOWN, Vocabulary
from penchant.engines.base import Engine, Scored
from penchant.errors import UserError
from penchant.records.names import column_name
from penchant.scoring.query import Query
from penchant.scoring.tiles import Tiles


@dataclass(slots=True)
class EncodedUser:
    history: Sequence[str]  # the steps that are read
    codes: np.ndarray | None  # theirs, in the table of steps
    profile: np.ndarray
    signal_profile: np.ndarray
    without: str  # the query's
    engine: Engine
    state: Any = None  # the engine's, once it is needed


class Predicted(NamedTuple):
    logits: np.ndarray  # [C]
    goals: dict[str, np.ndarray]  # [C] probabilities for each
    signals: np.ndarray | None = None  # if they are to be explained


class Predictor:
    def __init__(self, name: str, bundle: Bundle, catalogue: Catalogue, tiles: Tiles) -> None:
        self._name, self._manifest, self._catalogue, self._tiles = name, bundle.manifest, catalogue, tiles
        self.context_names = frozenset(feature.name for feature in bundle.manifest.context_features)
        self._users = Vocabulary(bundle.ids("users"))
        self._user_table = bundle.table("user")
        self._feature_tables = bundle.tensors("features")
        self.signals = None
        if bundle.manifest.signals:
            from penchant.scoring.signal_network import SignalNetwork  # Numba is slow to import

            self.signals = SignalNetwork(bundle, catalogue)
        self._signal_width = self.signals.width if self.signals else 0
        self._mostly_reads_sequence = not self.signals or bundle.manifest.blend.reads_sequence()

    def encode(self, query: Query, engine: Engine) -> EncodedUser:
        history = () if query.without == "sequence" else query.history
        history, codes = steps_of(history, query.activity, self._manifest)
        profile = self._profile(query)
        own = len(profile) - self._signal_width
        user = EncodedUser(history, codes, profile[:own], profile[own:], query.without, engine)
        if self._mostly_reads_sequence:  # now, so that it is timed as encoding
            self._state(user)
        return user

    def taste(self, user: EncodedUser) -> np.ndarray:
        """[D], or empty if the model has none"""
        return np.array(self._state(user).values.get("taste", ()), np.float32).ravel()

    def sequence(self, user: EncodedUser, rows: np.ndarray, explain: bool = False) -> Scored:
        """The sequence model's part."""
        if not len(rows):
            return Scored(np.zeros(0, np.float32), None)
        engine, steps, state = user.engine, len(user.history), self._state(user)

        def score_tile(tile: slice) -> Scored:
            candidates = self._catalogue.vectors("candidate", rows[tile], user.without)
            scored = engine.score(state, candidates, explain)
            return scored if explain else Scored(scored.logits, None)

        work = self._manifest.cost.of(steps, len(rows)) if engine.device == "cpu" else 0
        parts = self._tiles.map(score_tile, len(rows), engine.tile(steps), work)
        if len(parts) == 1:
            return parts[0]
        logits, attention = zip(*parts, strict=True)
        return Scored(np.concatenate(logits), None if attention[0] is None else np.concatenate(attention))

    def predict(
        self,
        query: Query,
        user: EncodedUser,
        items: Sequence[str],
        rows: np.ndarray,
        sequence: np.ndarray | None = None,
    ) -> Predicted:
        """sequence: that model's logits, if at hand. The query's features are those of these items."""
        blend, prior = self._manifest.blend, self._catalogue.prior.take(rows)
        if query.without == "popularity":
            prior[:] = self._catalogue.prior.base[UNKNOWN]
        reading = self.signals.reader(query, items, rows) if self.signals else None
        if sequence is None:
            is_needed = reading is None or blend.reads_sequence(reading.situations)
            sequence = self.sequence(user, rows).logits if is_needed else np.zeros(len(rows), np.float32)
        if not (self.signals and reading):
            return Predicted(blend(sequence, prior), {})
        outputs, goals = self.signals(reading, rows, user.signal_profile, query.features), {}
        logits = blend(sequence, prior, outputs[:, 0], reading.is_repeat, reading.situations)
        if self._manifest.goals:
            by_goal = blend.of_goals(outputs, logits).T
            chances = probabilities(by_goal.ravel()).reshape(by_goal.shape)
            goals = dict(zip(self._manifest.goals, chances, strict=True))
        return Predicted(logits, goals, reading.signals if query.explain else None)

    def _state(self, user: EncodedUser) -> Any:
        if user.state is None:
            steps = self._catalogue.history.take(self._catalogue.vocabulary.rows(user.history))
            if user.codes is not None:
                scales, shifts = self._feature_tables["steps"].take(user.codes, axis=1)
                steps = steps * scales + shifts
            user.state = user.engine.encode(steps, user.profile)
        return user.state

    def _profile(self, query: Query) -> np.ndarray:
        """The user's vector, then the context's, then what both add to the signals' network."""
        user = self._user_table[self._users.row(query.user_id)]
        context = {column_name(name): value for name, value in (query.context or {}).items()}
        if not self.context_names.issuperset(context):
            raise UserError(
                f"context: the model {self._name} has no {min(set(context) - self.context_names)[:128]!r}. "
                f"It was trained with: {', '.join(sorted(self.context_names)) or 'no context'}"
            )
        vectors = []
        for feature in self._manifest.context_features:
            value = context.get(feature.name)
            if not feature.accepts(value):
                raise UserError(f"context.{feature.name} must be a finite number")
            vectors.append(feature.embed(value, self._feature_tables[f"context.{feature.name}"]))
        if not vectors:
            return user
        own = len(user) - self._signal_width
        profile = np.concatenate([user[:own], sum(vectors)])
        profile[len(profile) - len(user[own:]) :] += user[own:]
        return profile


def probabilities(logits: np.ndarray) -> np.ndarray:
    scores = np.reciprocal(np.exp(np.minimum(-logits, 80)) + 1)
    if math.isnan(scores.dot(scores)):  # the cheapest way to find one
        raise UserError("the model cannot score this input: a numeric feature is too large")
    return scores
