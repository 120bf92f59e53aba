"""`Model`: the one path from ids to probabilities, for HTTP, the commands, evaluation and Python."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.bundles.repository import open_version
from penchant.bundles.repository.layout import VERSION, folder_of
from penchant.catalogue.items import Catalogue
from penchant.engines import start_engine
from penchant.engines.base import Engine
from penchant.engines.text_encoder import FILES, TextEncoder
from penchant.errors import BundleError, UserError
from penchant.records.entries import read_entries
from penchant.records.fields import Id, PageFields, RankFields, ScoreFields
from penchant.records.history import Item
from penchant.records.ids import as_id, as_ids
from penchant.records.item_values import features_of
from penchant.records.timestamps import moment
from penchant.scoring.candidates import Candidates
from penchant.scoring.contributions import contributions_to
from penchant.scoring.predictor import EncodedUser, Predictor, probabilities
from penchant.scoring.query import Answer, Query
from penchant.scoring.rules import Rules
from penchant.scoring.shortlist import Shortlister, best
from penchant.scoring.similarity import SimilarItems
from penchant.scoring.tiles import Tiles
from penchant.system.cpus import available_cpus

if TYPE_CHECKING:
    from penchant.signals.counters import ItemCounters

PROBE_TOLERANCE = {"exact": 2e-5, "fast": 2e-3}
SIMILAR_POOL = 100  # the fewest similar items that a user's scores, or the rules, choose among
WIDEST_SIMILAR_POOL = 2000
HALVING_PLACES = 5  # a similar item's value to a user halves with each so many places down the list


class Model:
    """One version of a model, on an engine that has reproduced its probes. Safe to share between threads."""

    engine: Engine

    def __init__(
        self,
        path: Path,
        engine: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        precision: str = "exact",
    ):
        bundle = Bundle(path)
        self.name = folder_of(path.absolute()).name
        self.version = int(path.name) if VERSION.fullmatch(path.name) else 0
        self.manifest = bundle.manifest
        self.rule = bundle.manifest.history
        self.catalogue = Catalogue(bundle)
        self._similar = SimilarItems(bundle, self.catalogue)
        self.feature_names = frozenset(feature.name for feature in self.manifest.candidate_features)
        #: What the scores and then the goals are the chances of. Empty if the model only ranks
        self.outcomes = [self.manifest.predicts, *self.manifest.goals] if self.manifest.predicts else []
        tiles = Tiles(threads or available_cpus())
        self._predictor = Predictor(self.name, bundle, self.catalogue, tiles)
        self.signals, self.context_names = self._predictor.signals, self._predictor.context_names
        self.counters: ItemCounters | None = None  # a server's, by which `explore` knows what has been shown
        if self.manifest.text:
            self._encoder = TextEncoder({name: (path / name).read_bytes() for name in FILES})
        self.engine = start_engine(bundle, engine, device, self._reproduce_probes, self._rehearse, precision)
        taste = self._predictor.taste(self._encode(Query("", ())))
        has_taste = len(taste) == self.catalogue.candidate.base.shape[1]
        self.shortlister = Shortlister(self.name, self.manifest, self.catalogue, tiles, has_taste)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        engine: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        precision: str = "exact",
    ) -> "Model":
        """Open `MODELS/name` at its pinned or newest sound version, or exactly `MODELS/name/version`."""
        return open_version(Path(path), lambda found: cls(found, engine, device, threads, precision))

    def score(self, user_id: Id, candidates: Iterable[Id], **more: Unpack[ScoreFields]) -> np.ndarray:
        """A probability for each candidate, in their order. Further fields are as over HTTP."""
        return self._ask({"user_id": as_id(user_id), "candidates": as_ids(candidates), **more}).scores

    def rank(self, user_id: Id, k: int = 10, **more: Unpack[RankFields]) -> tuple[Sequence[str], np.ndarray]:
        """The best `k` items and their scores. Without `candidates`: of the catalogue, less the history."""
        answer = self.ask(user_id, k, **more)
        return answer.items, answer.scores

    def similar(
        self, item_ids: Iterable[Id], k: int = 10, *, user_id: Id = "", **more: Unpack[PageFields]
    ) -> tuple[Sequence[str], np.ndarray]:
        """The `k` items that go best with one item or a basket. Without a user, scores only order them."""
        answer = self.ask(user_id, k, similar_to=item_ids, **more)
        return answer.items, answer.scores

    def ask(
        self,
        user_id: Id,
        k: int | None = None,
        *,
        similar_to: Iterable[Id] | None = None,
        **more: Unpack[RankFields],
    ) -> Answer:
        """The whole answer of `rank`, of `similar`, or without `k` of `score`: with goals and values."""
        lists = {"similar_to": similar_to, "candidates": more.get("candidates")}
        spelled = {name: as_ids(ids) for name, ids in lists.items() if ids is not None}
        return self._ask({"user_id": as_id(user_id), "k": k, **more, **spelled})

    def _ask(self, fields: dict[str, Any]) -> Answer:
        history = fields.pop("history", None)
        query = Query.of(fields)
        query.exclude, query.timestamp = as_ids(query.exclude), moment(query.timestamp)
        query.take_past(read_entries(() if history is None else history, as_ids), self.rule)
        return self.answer(query)

    def update_items(self, items: Iterable[Item]) -> None:
        """Add items, or change their attributes or availability, for this object's lifetime."""
        self.catalogue.update(items)
        self.embed_texts()

    def embed_texts(self, most: int | None = None) -> list[Item]:
        """Read the texts that have changed in the catalogue. Returns their vectors, for a store to keep."""
        return self.catalogue.embed_texts(self._encoder, most) if self.catalogue.unembedded else []

    def work(self, steps: int, candidates: int | None, k: int | None = None) -> int:
        """Multiply-adds for a history of this length and this many candidates (None: the catalogue)."""
        steps = min(steps, self.rule.length)
        if candidates is not None:
            return self.manifest.cost.of(steps, candidates)
        count = len(self.catalogue.on_sale)
        return self.shortlister.work(steps, count, self.shortlister.plan(count, k or 1))

    def engine_for(self, steps: int, candidates: int | None) -> Engine:
        """Beside a GPU, a request that is too small to gain from it stays on the CPU."""
        count = self.shortlister.plan(len(self.catalogue.on_sale), 1) if candidates is None else candidates
        return self.engine.for_size(min(steps, self.rule.length), count)

    def answer(self, query: Query) -> Answer:
        if query.k is not None and query.k < 1:
            raise UserError(f"k must be at least 1, not {query.k}")
        if query.rules or query.features:
            self._check_names(query)
        started = perf_counter()
        user = self._encode(query)
        encoded = perf_counter()
        if query.similar_to is not None:
            answer = self._rank_similar(query, user)
        elif query.candidates is None:
            answer = self._rank_catalogue(query, user)
        elif query.k is None:
            answer = self._score_candidates(query, user, Candidates.of(self.catalogue, query.candidates))
        else:
            answer = self._rank(query, user, Candidates.eligible(self.catalogue, query.candidates, query))
        if query.explain and query.is_scored:
            work = self.work(len(answer.history), len(answer.items))
            answer.contributions = contributions_to(answer, query, self.manifest, self.answer, work)
        answer.encode_seconds, answer.score_seconds = encoded - started, perf_counter() - encoded
        return answer

    def _check_names(self, query: Query) -> None:
        if unknown := query.features.keys() - self.feature_names - query.weight_names:
            raise UserError(
                f"features: no weight names {min(unknown)[:64]!r}, and the model {self.name} has no such "
                f"feature. It was trained with: {', '.join(sorted(self.feature_names)) or 'none'}"
            )
        for outcome in (query.rules and query.rules.weights) or ():
            if not query.is_scored:
                raise UserError("weights: these need a user's chances, so send `user_id` too")
            if not self.outcomes:
                raise UserError(
                    f"weights: {self.name} only ranks. Train on impressions to get chances to weigh"
                )
            if outcome not in self.outcomes:
                raise UserError(
                    f"weights.{outcome[:64]}: {self.name} predicts only {', '.join(self.outcomes)}. "
                    "`penchant train --goal` adds an outcome"
                )

    def _encode(self, query: Query) -> EncodedUser:
        steps = 0 if query.without == "sequence" else len(query.history)
        engine = self.engine_for(steps, None if query.candidates is None else len(query.candidates))
        return self._predictor.encode(query, engine)

    def _score_candidates(self, query: Query, user: EncodedUser, candidates: Candidates) -> Answer:
        items, rows, unknown = candidates
        sequence = attention = None
        if query.explain:
            sequence, attention = self._predictor.sequence(user, rows, explain=True)
        logits, goals, signals = self._predictor.predict(query, user, items, rows, sequence)
        scores = probabilities(logits)
        return Answer(items, scores, user.history, unknown, attention, signals=signals, goals=goals)

    def _rank_catalogue(self, query: Query, user: EncodedUser) -> Answer:
        favoured = self.signals.reader.favoured(query) if self.signals else np.zeros(0, np.intp)
        rows = self.catalogue.on_sale_with(query.filter)
        rows, shortened = self.shortlister.choose(query, rows, self._predictor.taste(user), favoured)
        # Without signals or rules, only the chosen rows' ids need to be looked up.
        candidates = Candidates(
            self.catalogue.vocabulary.ids_at(rows) if self.signals or query.rules else (), rows, []
        )
        if query.pinned:
            candidates = Candidates.eligible(self.catalogue, candidates.items, query)
        answer = self._rank(query, user, candidates)
        answer.shortlist = len(rows) if shortened else None
        return answer

    def _rank_similar(self, query: Query, user: EncodedUser, pool: int = SIMILAR_POOL) -> Answer:
        k = query.k or 1
        if not (query.rules or query.is_scored):
            return self._similar.answer(query, k, self.counters)
        near = self._similar.answer(query, pool := max(pool, 4 * k), self.counters)
        candidates = Candidates.eligible(self.catalogue, near.items, query)
        if query.is_scored:
            closeness = np.exp2(np.arange(len(candidates.rows)) / -HALVING_PLACES)
            answer = self._rank(query, user, candidates, closeness)
        else:
            score_of = dict(zip(near.items, near.scores.tolist(), strict=True))
            scores = np.array([score_of.get(item, -1) for item in candidates.items])  # a pin may be far off
            places, values, explored = self._arrange(query, candidates, {"": scores})
            items = [candidates.items[at] for at in places.tolist()]
            answer = Answer(items, scores[places].astype(np.float32), (), values=values, explored=explored)
        if len(answer.items) < k and len(near.items) == pool < WIDEST_SIMILAR_POOL:  # the caps want others
            return self._rank_similar(query, user, WIDEST_SIMILAR_POOL)
        answer.unknown_items = list(dict.fromkeys([*near.unknown_items, *candidates.unknown]))
        return answer

    def _rank(
        self, query: Query, user: EncodedUser, candidates: Candidates, closeness: np.ndarray | None = None
    ) -> Answer:
        items, rows, unknown = candidates
        if query.features:
            query = replace(query, features=features_of(items, query.features, query.candidates or ()))
        logits, goals, signals = self._predictor.predict(query, user, items, rows)
        answer = Answer((), logits, user.history, unknown)
        if query.rules or closeness is not None:
            # In double precision, so that no two logits come out as one chance.
            chances = {self.manifest.predicts or "": probabilities(logits.astype(float)), **goals}
            order, answer.values, answer.explored = self._arrange(query, candidates, chances, closeness)
        else:
            order = best(logits, query.k or len(rows) + 1)
        answer.items = (
            [items[at] for at in order.tolist()] if items else self.catalogue.vocabulary.ids_at(rows[order])
        )
        answer.scores = probabilities(logits[order])
        answer.goals = {goal: chance[order] for goal, chance in goals.items()}
        if query.explain:
            answer.attention = self._predictor.sequence(user, rows[order], explain=True).attention
            answer.signals = None if signals is None else signals[order]
        return answer

    def _arrange(
        self,
        query: Query,
        candidates: Candidates,
        chances: dict[str, np.ndarray],
        closeness: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
        from penchant.scoring.arranging import arrange  # Numba is slow to import

        return arrange(query, self.catalogue, candidates, chances, self.counters, closeness)

    def values(self, query: Query, answer: Answer) -> np.ndarray:
        """What the query's rules make of an earlier answer's scores and goals."""
        from penchant.scoring.arranging import values_of

        rows = self.catalogue.vocabulary.rows(answer.items)
        features = features_of(answer.items, query.features, query.candidates or ())
        lacking = dict.fromkeys(self.manifest.goals, 0 * answer.scores)  # if an earlier version gave it
        chances = {self.manifest.predicts or "": answer.scores} | lacking | answer.goals
        return values_of(query.rules or Rules(), self.catalogue, rows, chances, features)

    def _rehearse(self, engine: Engine, steps: int, candidates: int) -> None:
        """Score a made-up request, for `engine` to be timed."""
        self.engine, items = engine, cycle(self.catalogue.vocabulary.ids[:candidates] or [""])
        self.answer(Query("", list(islice(items, candidates)), list(islice(items, steps))))

    def _reproduce_probes(self, engine: Engine) -> None:
        self.engine = engine
        for probe in self.manifest.probes:
            query = Query(probe.user_id, probe.candidates, probe.history, probe.context)
            query.signals, query.features = probe.given_signals(), probe.features
            answer = self.answer(query)
            found, wanted = [answer.scores, *answer.goals.values()], [probe.scores, *probe.goals.values()]
            error = float(np.abs(np.subtract(found, wanted)).max())
            if error > PROBE_TOLERANCE[engine.precision]:
                raise BundleError(
                    f"the {engine.name} engine on {engine.device} misses a probe score of {self.name} "
                    f"version {self.version} by {error:.1e}. Try another --engine, or export the model anew"
                )
