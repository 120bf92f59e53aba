"""`Model`: the one path from ids to probabilities, for HTTP, the commands, evaluation and Python."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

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
from penchant.steps import steps_of
from penchant.vocabulary import RESERVED, UNKNOWN, Vocabulary

log = logging.getLogger(__name__)

PROBE_TOLERANCE = {"exact": 2e-5, "fast": 2e-3}
WORK_TO_SPREAD = 40_000_000  # multiply-adds; below this the hand-over costs more than it saves
LANES = 64  # candidates are split at multiples of the kernels' widest tile

SIGNALS_FOR_ALL = 5000  # a larger catalogue gets signals only for a shortlist,
SIGNAL_SHORTLIST = 1000  # of this many by the sequence model, the trending items, and the user's own

Ids = Sequence[str | int]


class EncodedUser(NamedTuple):
    history: Sequence[str]  # the steps that were read
    engine: Engine
    state: Any  # the engine's
    signal_profile: np.ndarray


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
        self.signals = None
        if self.manifest.signals:
            from penchant.signals.network import SignalNetwork  # Numba is slow to import

            self.signals = SignalNetwork(bundle, self.manifest.signals, self.catalogue)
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
        user = self._encode(query)
        encoded = perf_counter()
        if query.candidates is None:
            answer = self._rank_catalogue(query, user)
        else:
            answer = self._score_candidates(query, user, query.candidates)
        answer.encode_seconds, answer.score_seconds = encoded - started, perf_counter() - encoded
        return answer

    def _encode(self, query: Query) -> EncodedUser:
        history, codes = steps_of(query.history, query.activity, self.manifest)
        steps = self.catalogue.history.take(self.catalogue.vocabulary.rows(history))
        if codes is not None:
            scales, shifts = self._feature_tables["steps"].take(codes, axis=1)
            steps = steps * scales + shifts
        profile = self._profile(query)
        own = len(profile) - (self.signals.width if self.signals else 0)
        engine = self.engine_for(len(history), None if query.candidates is None else len(query.candidates))
        return EncodedUser(history, engine, engine.encode(steps, profile[:own]), profile[own:])

    def _profile(self, query: Query) -> np.ndarray:
        """The user's vector, then the context's, then what both add to the signals' network."""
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
        if not vectors:
            return user
        own = len(user) - (self.signals.width if self.signals else 0)
        profile = np.concatenate([user[:own], sum(vectors)])
        profile[len(profile) - len(user[own:]) :] += user[own:]
        return profile

    def _score_candidates(self, query: Query, user: EncodedUser, items: Sequence[str]) -> Answer:
        if query.k is not None:
            excluded = set(query.exclude)
            items = [item for item in dict.fromkeys(items) if item not in excluded]
        rows = self.catalogue.vocabulary.rows(items)
        missing = (rows == UNKNOWN).nonzero()[0].tolist()
        unknown = list(dict.fromkeys([items[at] for at in missing])) if missing else []
        logits, attention = self._score_rows(user, rows, query.explain)
        logits, signals = self._finish(query, user, items, rows, logits)
        if query.k is not None:
            logits[self.catalogue.withdrawn[rows]] = -np.inf
            best = _best(logits, query.k)
            items, logits = [items[at] for at in best], logits[best]
            attention, signals = (None if part is None else part[best] for part in (attention, signals))
        return Answer(items, self._probabilities(logits), user.history, unknown, attention, signals=signals)

    def _finish(
        self, query: Query, user: EncodedUser, items: Sequence[str], rows: np.ndarray, sequence: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The whole logits from the sequence model's, and the signals if they are to be explained."""
        if self.signals is None:
            return sequence + self.catalogue.prior.take(rows), None
        logits, signals = self.signals(query, items, rows, user.signal_profile, sequence)
        return logits, signals if query.explain else None

    def _rank_catalogue(self, query: Query, user: EncodedUser) -> Answer:
        catalogue, ids = self.catalogue, self.catalogue.vocabulary.ids

        def score_tile(start: int, stop: int) -> Scored:
            rows = start + RESERVED, stop + RESERVED
            logits = user.engine.score(user.state, catalogue.candidate.span(*rows), False).logits
            return Scored(logits + catalogue.prior.span(*rows), None)

        logits = self._in_tiles(user.engine, score_tile, len(user.history), len(catalogue)).logits
        logits[self._places(query.exclude, len(logits))] = -np.inf
        logits[catalogue.withdrawn[RESERVED : RESERVED + len(logits)]] = -np.inf
        k, signals, shortlist = query.k or len(logits) + 1, None, None
        if self.signals is None:
            best = _best(logits, k)
            logits = logits[best]
        else:
            if len(logits) > max(k, SIGNALS_FOR_ALL):
                favoured = self._places(
                    [*query.history, *self.signals.reader.counters.trending()], len(logits)
                )
                places = np.union1d(_best(logits, max(4 * k, SIGNAL_SHORTLIST)), favoured)
                places = places[logits[places] != -np.inf]
                shortlist = len(places)
            else:
                places = np.flatnonzero(logits != -np.inf)
            rows = places + RESERVED
            sequence = logits[places] - catalogue.prior.take(rows)
            logits, signals = self._finish(query, user, [ids[at] for at in places.tolist()], rows, sequence)
            order = _best(logits, k)
            best, logits, signals = places[order], logits[order], None if signals is None else signals[order]
        attention = self._score_rows(user, best + RESERVED, True).attention if query.explain else None
        items, scores = [ids[at] for at in best.tolist()], self._probabilities(logits)
        return Answer(items, scores, user.history, [], attention, signals=signals, shortlist=shortlist)

    def _places(self, ids: Sequence[str], count: int) -> np.ndarray:
        """Among the catalogue's first `count` items. Some ids may be unknown, or brand new."""
        places = self.catalogue.vocabulary.rows(ids) - RESERVED
        return places[(places >= 0) & (places < count)]

    def _score_rows(self, user: EncodedUser, rows: np.ndarray, explain: bool) -> Scored:
        def score_tile(start: int, stop: int) -> Scored:
            scored = user.engine.score(user.state, self.catalogue.candidate.take(rows[start:stop]), explain)
            return scored if explain else Scored(scored.logits, None)

        return self._in_tiles(user.engine, score_tile, len(user.history), len(rows))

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
