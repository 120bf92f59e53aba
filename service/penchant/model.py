"""`Model`: the one path from ids to probabilities, for HTTP, the commands, evaluation and Python."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from penchant.bundle import (
    MANIFEST,
    VERSION,
    Bundle,
    model_names,
    pinned_version,
    version_folder,
    wanted_versions,
)
from penchant.catalogue import Catalogue
from penchant.cpus import available_cpus
from penchant.engines import start_engine
from penchant.engines.base import Engine, Scored
from penchant.errors import BundleError, UserError
from penchant.history import Attributes, Item
from penchant.ids import as_id, as_ids
from penchant.names import column_name
from penchant.query import Answer, Query
from penchant.vocabulary import RESERVED, UNKNOWN, Vocabulary

log = logging.getLogger(__name__)

PROBE_TOLERANCE = {"exact": 2e-5, "fast": 2e-3}
WORK_TO_SPREAD = 40_000_000  # multiply-adds; below this the hand-over costs more than it saves
LANES = 64  # candidates are split at multiples of the kernels' widest tile

Ids = Sequence[str | int]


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
        self.name = path.absolute().parent.name
        self.version = int(path.name) if VERSION.fullmatch(path.name) else 0
        self.manifest = bundle.manifest
        self.rule = bundle.manifest.history
        self.catalogue = Catalogue(bundle)
        self.context_names = frozenset(feature.name for feature in self.manifest.context_features)
        self._users = Vocabulary(bundle.ids("users"))
        self._user_table = bundle.table("user")
        self._feature_tables = bundle.tensors("features")
        self._threads = threads or available_cpus()
        self._pool = ThreadPoolExecutor(self._threads, "penchant-tile")
        self.engine = start_engine(bundle, engine, device, self._reproduce_probes, self._rehearse, precision)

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
        path = Path(path)
        if (path / MANIFEST).exists():
            return cls(path, engine, device, threads, precision)
        faults = []
        for version in wanted_versions(path, pinned_version(path)):
            try:
                model = cls(version_folder(path, version), engine, device, threads, precision)
            except BundleError as fault:
                faults.append(fault)
                continue
            for skipped in faults:
                log.warning("using version %d, because %s", version, skipped)
            return model
        inside = [str(path / name) for name in model_names(path)]
        remedy = f"Name one of {', '.join(inside)}" if inside else "`penchant train` publishes one"
        raise faults[0] if faults else BundleError(f"there is no model at {path}. {remedy}")

    def score(
        self, user_id: str | int, candidates: Ids, *, history: Ids = (), context: Attributes | None = None
    ) -> np.ndarray:
        """A probability for each candidate, in their order. `history` is item ids, oldest first."""
        return self.answer(Query(as_id(user_id), as_ids(candidates), as_ids(history), context)).scores

    def rank(
        self,
        user_id: str | int,
        k: int = 10,
        *,
        candidates: Ids | None = None,
        history: Ids = (),
        context: Attributes | None = None,
        exclude: Ids = (),
    ) -> tuple[Sequence[str], np.ndarray]:
        """The best `k` items and their scores. Without candidates: of the catalogue, less the history."""
        seen, barred = as_ids(history), as_ids(exclude)
        if candidates is None:
            answer = self.answer(Query(as_id(user_id), None, seen, context, k, seen + barred))
        else:
            answer = self.answer(Query(as_id(user_id), as_ids(candidates), seen, context, k, barred))
        return answer.items, answer.scores

    def update_items(self, items: Iterable[Item]) -> None:
        """Add items, or change their attributes or availability, for this object's lifetime."""
        self.catalogue.update(items)

    def work(self, steps: int, candidates: int | None) -> int:
        """Multiply-adds for a history of this length and this many candidates (None: the catalogue)."""
        cost, steps = self.manifest.cost, min(steps, self.rule.length)
        count = len(self.catalogue) if candidates is None else candidates
        return steps * cost.per_step + count * (cost.per_candidate + steps * cost.per_pair)

    def engine_for(self, steps: int, candidates: int | None) -> Engine:
        """Beside a GPU, a request that is too small to gain from it stays on the CPU."""
        count = len(self.catalogue) if candidates is None else candidates
        return self.engine.for_size(min(steps, self.rule.length), count)

    def answer(self, query: Query) -> Answer:
        if query.k is not None and query.k < 1:
            raise UserError(f"k must be at least 1, not {query.k}")
        started = perf_counter()
        history = query.history[max(0, len(query.history) - self.rule.length) :]
        engine = self.engine_for(len(history), None if query.candidates is None else len(query.candidates))
        state = engine.encode(
            self.catalogue.history.take(self.catalogue.vocabulary.rows(history)), self._profile(query)
        )
        encoded = perf_counter()
        if query.candidates is None:
            answer = self._rank_catalogue(query, history, engine, state)
        else:
            answer = self._score_candidates(query, query.candidates, history, engine, state)
        answer.encode_seconds, answer.score_seconds = encoded - started, perf_counter() - encoded
        return answer

    def _profile(self, query: Query) -> np.ndarray:
        """The user's vector, then the context's. [U]"""
        user = self._user_table[self._users.row(query.user_id)]
        context = {column_name(name): value for name, value in (query.context or {}).items()}
        if not self.context_names.issuperset(context):
            raise UserError(
                f"context: the model {self.name} has no {min(set(context) - self.context_names)[:128]!r}. "
                f"It was trained with: {', '.join(sorted(self.context_names)) or 'no context'}"
            )
        vectors = []
        for feature in self.manifest.context_features:
            value = context.get(feature.name)
            if not feature.accepts(value):
                raise UserError(f"context.{feature.name} must be a finite number")
            vectors.append(feature.embed(value, self._feature_tables[f"context.{feature.name}"]))
        return np.concatenate([user, sum(vectors)]) if vectors else user

    def _score_candidates(
        self, query: Query, items: Sequence[str], history: Sequence[str], engine: Engine, state: Any
    ) -> Answer:
        if query.k is not None:
            excluded = set(query.exclude)
            items = [item for item in dict.fromkeys(items) if item not in excluded]
        rows = self.catalogue.vocabulary.rows(items)
        missing = (rows == UNKNOWN).nonzero()[0].tolist()
        unknown = list(dict.fromkeys([items[at] for at in missing])) if missing else []
        logits, attention = self._score_rows(engine, state, len(history), rows, query.explain)
        logits = logits + self.catalogue.prior.take(rows)
        if query.k is not None:
            logits[self.catalogue.withdrawn[rows]] = -np.inf
            best = _best(logits, query.k)
            items, logits = [items[at] for at in best], logits[best]
            attention = None if attention is None else attention[best]
        return Answer(items, self._probabilities(logits), history, unknown, attention)

    def _rank_catalogue(self, query: Query, history: Sequence[str], engine: Engine, state: Any) -> Answer:
        catalogue = self.catalogue

        def score_tile(start: int, stop: int) -> Scored:
            rows = start + RESERVED, stop + RESERVED
            logits = engine.score(state, catalogue.candidate.span(*rows), False).logits
            return Scored(logits + catalogue.prior.span(*rows), None)

        logits = self._in_tiles(engine, score_tile, len(history), len(catalogue)).logits
        excluded = catalogue.vocabulary.rows(query.exclude) - RESERVED  # some may be unknown, or brand new
        logits[excluded[(excluded >= 0) & (excluded < len(logits))]] = -np.inf
        logits[catalogue.withdrawn[RESERVED : RESERVED + len(logits)]] = -np.inf
        best = _best(logits, query.k or len(logits) + 1)
        items = [catalogue.vocabulary.ids[at] for at in best.tolist()]
        attention = (
            self._score_rows(engine, state, len(history), best + RESERVED, True).attention
            if query.explain
            else None
        )
        return Answer(items, self._probabilities(logits[best]), history, [], attention)

    def _score_rows(self, engine: Engine, state: Any, steps: int, rows: np.ndarray, explain: bool) -> Scored:
        def score_tile(start: int, stop: int) -> Scored:
            scored = engine.score(state, self.catalogue.candidate.take(rows[start:stop]), explain)
            return scored if explain else Scored(scored.logits, None)

        return self._in_tiles(engine, score_tile, steps, len(rows))

    def _in_tiles(
        self, engine: Engine, score_tile: Callable[[int, int], Scored], steps: int, count: int
    ) -> Scored:
        """Tiles bound the memory, and let a large request use every core."""
        size = engine.tile(steps)
        spread = self._threads > 1 and engine.device == "cpu" and self.work(steps, count) > WORK_TO_SPREAD
        if spread:
            size = min(size, -(-count // (self._threads * LANES)) * LANES)
        if count <= size:
            return score_tile(0, count) if count else Scored(np.zeros(0, np.float32), None)
        starts = range(0, count, size)
        stops = [*starts[1:], count]
        logits, attention = zip(*(self._pool.map if spread else map)(score_tile, starts, stops), strict=True)
        return Scored(np.concatenate(logits), None if attention[0] is None else np.concatenate(attention))

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        odds_against = np.exp(np.minimum(logits * -self.manifest.scale - self.manifest.shift, 80))
        scores = np.reciprocal(odds_against + 1)
        if math.isnan(scores.dot(scores)):  # the cheapest way to find one
            raise UserError("the model cannot score this input: a numeric feature is too large")
        return scores

    def _rehearse(self, engine: Engine, steps: int, candidates: int) -> None:
        """Score a made-up request, for `engine` to be timed."""
        self.engine, items = engine, cycle(self.catalogue.vocabulary.ids[:candidates] or [""])
        self.answer(Query("", list(islice(items, candidates)), list(islice(items, steps))))

    def _reproduce_probes(self, engine: Engine) -> None:
        self.engine = engine
        for probe in self.manifest.probes:
            scores = self.score(probe.user_id, probe.candidates, history=probe.history, context=probe.context)
            error = float(np.abs(scores - probe.scores).max())
            if error > PROBE_TOLERANCE[engine.precision]:
                raise BundleError(
                    f"the {engine.name} engine on {engine.device} misses a probe score of {self.name} "
                    f"version {self.version} by {error:.1e}. Try another --engine, or export the model anew"
                )


def _best(logits: np.ndarray, k: int) -> np.ndarray:
    """Positions of the k highest, best first, the earlier first among equals, and none at minus infinity."""
    # The k-th highest of a sample is no higher than that of all, and leaves few enough to sort.
    sample = logits[:: max(1, math.isqrt(len(logits) // k) // 2)]
    floor = np.partition(sample, -k)[-k] if k < len(sample) else -np.inf
    contenders = (~(logits < max(floor, np.finfo(np.float32).min))).nonzero()[0]  # NaN stays, to be refused
    return contenders[np.argsort(-logits[contenders], kind="stable")[:k]]
