"""The one scoring path, for every route and for `penchant score`: choose, admit, read, compute, count."""

import random
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from penchant.errors import DeviceFault, StoreUnavailable
from penchant.records.history import HistoryRule, Impression
from penchant.scoring.model import Model
from penchant.scoring.query import Answer, Past, Query
from penchant.serving import metrics
from penchant.serving.admission import Admission
from penchant.serving.model_registry import Loaded, ModelRegistry
from penchant.serving.recorder import Recorder
from penchant.serving.refusals import Refusal, check_count
from penchant.serving.request import Caller, ScoringRequest
from penchant.serving.settings import Settings
from penchant.serving.shadow import Shadow
from penchant.serving.traffic_split import Assignment, TrafficSplit
from penchant.stores import Store
from penchant.stores.reading import ActivityReader

MOST_ATTENTION_WEIGHTS = 1_000_000  # about 12 MB of JSON
MOST_SIGNAL_SETS = 1000  # they are spelled out on the event loop
NOBODY = "\0"  # no user's id


class Result(NamedTuple):
    model: Model
    query: Query
    answer: Answer
    degraded: bool
    seconds: tuple[float, float, float, float]  # in the order of metrics.STAGES
    assignment: Assignment
    unknown_context: Sequence[str] = ()
    first_attempt: Impression | None = None  # of a retry, whose reply is about that page

    def reply(self, request_id: str) -> dict[str, Any]:
        answer, first = self.answer, self.first_attempt
        reply: dict[str, Any] = (
            {"request_id": first.request_id, "model": first.model, "version": first.version}
            if first
            else {"request_id": request_id, "model": self.model.name, "version": self.model.version}
        )
        if self.query.k is not None:
            reply["items"] = answer.items
        reply.update(
            scores=answer.scores, history_length=len(answer.history), unknown_items=answer.unknown_items
        )
        if answer.goals:
            reply["goals"] = answer.goals
        if answer.values is not None:
            reply["values"] = answer.values
        if self.query.rules and self.query.rules.explore:
            reply["explored"] = list(answer.explored)
        if answer.shortlist is not None:
            reply["shortlist"] = answer.shortlist
        if self.assignment.test is not None:
            reply.update(test=self.assignment.test, arm=self.assignment.arm)
        if self.unknown_context:
            reply["unknown_context"] = self.unknown_context
        if self.degraded:
            reply["degraded"] = True
        if self.query.explain:
            attention = None if answer.attention is None else answer.attention.copy(order="C")
            reply.update(history=list(answer.history), attention=attention)
            if answer.contributions is not None:
                reply["contributions"] = answer.contributions.by_item()
            if answer.signals is not None:
                from penchant.signals.units import in_plain_units  # Numba is slow to import

                reply["signals"] = in_plain_units(answer.signals)
        return reply


class ScoringPipeline:
    def __init__(self, settings: Settings, store: Store, registry: ModelRegistry, recorder: Recorder) -> None:
        self.split = TrafficSplit(settings, registry.serving)
        self.admission = Admission(settings.worker_threads(), settings.queue_timeout)
        self.device_lost = False
        self.store_emptied = False
        self._settings = settings
        self._store, self._read_activity = store, ActivityReader(store)
        self._registry = registry
        self._recorder = recorder
        self._shadow = Shadow(self.admission, settings.max_rank_work)

    def find(self, name: str, caller: Caller) -> Loaded:
        loaded = self._registry.serving.get(name)
        caller.model = name if loaded else metrics.UNKNOWN
        if loaded is None:
            raise Refusal(
                "unknown_model", f"model: there is no {name[:64]!r}. The models are: {self._names()}"
            )
        return loaded

    async def answer(self, request: ScoringRequest, caller: Caller) -> Result:
        name = request.model
        if name is None:
            name = self.split.model_for(request.split_key or request.user_id)
        if name is None:
            raise Refusal("invalid", f"model: name one of {self._names()}, or set --default-model")
        loaded = self.find(name, caller)
        model = loaded.model
        if request.explain and not caller.may_read_history:
            raise Refusal("weak_key", "explain shows a user's history, and this key may only score")
        unknown_context = self._unknown_context(request) if request.context else ()
        query = self._query(request, model)

        admitted = perf_counter()
        steps = model.rule.length if request.past is None else min(len(request.past[0]), model.rule.length)
        count = None if query.candidates is None else len(query.candidates)
        self.admission.check_room(model, steps, count, admitted - caller.arrived)
        shadow = self._registry.serving[self._settings.shadow].model if self._settings.shadow else model
        past, degraded = await self._read_past(request, loaded, shadow.rule)
        query.take_past(past, model.rule)
        read = perf_counter()
        try:
            answer = await self.admission.run(model, query, caller.gone)
        except DeviceFault as fault:
            self.device_lost |= fault.fatal
            raise
        computing = answer.encode_seconds + answer.score_seconds
        queued = admitted - caller.arrived + perf_counter() - read - computing
        seconds = queued, read - admitted, answer.encode_seconds, answer.score_seconds
        assignment = self.split.assignment(
            name if query.is_scored and not request.model else None, request.test, request.arm
        )
        result = Result(model, query, answer, degraded, seconds, assignment, unknown_context)
        if not query.is_scored:
            return result
        _count(result)
        if shadow.name != name and len(answer.scores) and not degraded:
            caller.afterwards = lambda: self._offer_to_shadow(shadow, result, past, request)
        return result

    def _names(self) -> str:
        return ", ".join(sorted(self._registry.serving))

    def _unknown_context(self, request: ScoringRequest) -> list[str]:
        """A page that is recorded keeps these for the next model. Otherwise they can only be mistakes."""
        unknown = sorted(set(request.context or ()) - self._registry.context_names)
        if unknown and not request.record:
            known = ", ".join(sorted(self._registry.context_names)) or "no context"
            raise Refusal("invalid", f"context: no model has {unknown[0][:64]!r}. They take: {known}")
        return unknown

    def _query(self, request: ScoringRequest, model: Model) -> Query:
        settings = self._settings
        query = replace(request, most_work=settings.max_rank_work)
        if request.user_id and self._recorder.deletions.time_of(request.user_id) is not None:
            query.user_id = NOBODY  # so that the vector that was trained for them goes unused
        replies = len(request.candidates or ())
        if request.context or request.features:
            self._keep_own(query, request, model)
        if request.k is not None:
            replies = min(request.k, len(model.catalogue) if request.candidates is None else replies)
            check_count("k", replies, settings.max_candidates, "--max-candidates")
        if request.explain and replies > (most := _most_explained(model)):
            raise Refusal(
                "too_large", f"explain: {model.name} explains {most:,} scores at most. Ask for fewer"
            )
        return query

    async def _read_past(
        self, request: ScoringRequest, loaded: Loaded, other: HistoryRule
    ) -> tuple[Past, bool]:
        """Enough for the other rule too, and whether it is partial, because the store is down or emptied."""
        if request.past is not None:
            return request.past, False
        user_id, rule, store = request.user_id, loaded.model.rule, self._store
        try:
            if loaded.cursor is None:
                raise StoreUnavailable(f"the store at {store.description} has not answered yet")
            async with self.admission.reads.queue(store.shard(user_id)):
                past = await self._read_activity(user_id, rule, other, every_event=request.excludes_seen)
                return past, self.store_emptied
        except StoreUnavailable:
            if self._settings.when_store_down == "fail":
                raise
            return ((), None), True

    def _keep_own(self, query: Query, request: ScoringRequest, model: Model) -> None:
        """Leave out the names that only other models take. A feature that none takes stays, to be refused."""
        context, others = request.context or {}, self._registry.feature_names - model.feature_names
        query.context = {name: context[name] for name in model.context_names if name in context}
        others -= request.weight_names
        query.features = {name: values for name, values in request.features.items() if name not in others}

    def _offer_to_shadow(self, shadow: Model, live: Result, past: Past, request: ScoringRequest) -> None:
        query = replace(live.query)
        self._keep_own(query, request, shadow)
        query.history, query.activity = shadow.rule.select(*past)
        self._shadow.offer(shadow, live.model.name, query, live.answer)


def _most_explained(model: Model) -> int:
    return min(
        MOST_ATTENTION_WEIGHTS // model.rule.length,
        MOST_SIGNAL_SETS if model.signals else MOST_ATTENTION_WEIGHTS,
    )


def _count(result: Result) -> None:
    series, answer = metrics.of_model(result.model.name), result.answer
    for stage, seconds in zip(series.stages, result.seconds, strict=True):
        stage.observe(seconds)
    if result.query.candidates:
        series.candidates.inc(len(result.query.candidates))
    if answer.unknown_items:
        series.unknown_items.inc(len(answer.unknown_items))
    if result.degraded:
        series.degraded.inc()
    elif not answer.history:
        series.cold_users.inc()
    if count := len(answer.scores):
        series.scores.observe(answer.scores.item(int(random.random() * count)))
