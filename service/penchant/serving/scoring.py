"""The one scoring path, for every route and for `penchant score`: choose, admit, read, compute, count."""

import random
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from penchant.errors import DeviceFault, StoreUnavailable
from penchant.history import Attributes
from penchant.model import Model
from penchant.query import Answer, Query
from penchant.serving import metrics
from penchant.serving.admission import Admission
from penchant.serving.model_registry import Loaded, ModelRegistry
from penchant.serving.refusals import Refusal, check_count
from penchant.serving.request import Caller, ScoringRequest
from penchant.serving.settings import Settings
from penchant.serving.shadow import Shadow
from penchant.serving.traffic_split import TrafficSplit
from penchant.stores import Store

MOST_ATTENTION_WEIGHTS = 1_000_000  # about 12 MB of JSON


class Result(NamedTuple):
    model: Model
    query: Query
    answer: Answer
    degraded: bool
    seconds: tuple[float, float, float, float]  # in the order of metrics.STAGES

    def reply(self, request_id: str) -> dict[str, Any]:
        answer = self.answer
        reply: dict[str, Any] = {
            "request_id": request_id,
            "model": self.model.name,
            "version": self.model.version,
        }
        if self.query.k is not None:
            reply["items"] = answer.items
        reply.update(
            scores=answer.scores, history_length=len(answer.history), unknown_items=answer.unknown_items
        )
        if answer.shortlist is not None:
            reply["shortlist"] = answer.shortlist
        if self.degraded:
            reply["degraded"] = True
        if self.query.explain:
            attention = None if answer.attention is None else answer.attention.copy(order="C")
            reply.update(history=answer.history, attention=attention)
        return reply


class ScoringPipeline:
    def __init__(self, settings: Settings, store: Store, registry: ModelRegistry) -> None:
        self.split = TrafficSplit(settings, registry.serving)
        self.admission = Admission(settings.worker_threads(), settings.queue_timeout)
        self.device_lost = False
        self.store_emptied = False
        self._settings = settings
        self._store = store
        self._registry = registry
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
        name = self.split.model_for(request.user_id) if request.model is None else request.model
        if name is None:
            raise Refusal("invalid", f"model: name one of {self._names()}, or set --default-model")
        loaded = self.find(name, caller)
        model = loaded.model
        if request.explain and not caller.may_read_history:
            raise Refusal("weak_key", "explain shows a user's history, and this key may only score")
        query = self._query(request, model)

        admitted = perf_counter()
        steps = model.rule.length if request.history is None else min(len(request.history), model.rule.length)
        count = None if query.candidates is None else len(query.candidates)
        self.admission.check_room(model, steps, count, admitted - caller.arrived)
        degraded = await self._add_history(query, request, loaded)
        read = perf_counter()
        try:
            answer = await self.admission.run(model, query, caller.gone)
        except DeviceFault as fault:
            self.device_lost |= fault.fatal
            raise
        computing = answer.encode_seconds + answer.score_seconds
        queued = admitted - caller.arrived + perf_counter() - read - computing
        seconds = queued, read - admitted, answer.encode_seconds, answer.score_seconds
        result = Result(model, query, answer, degraded, seconds)
        if query.similar_to is not None:  # its scores are no probabilities, to count or to compare
            return result
        _count(result)
        if self._settings.shadow and self._settings.shadow != name and len(answer.scores) and not degraded:
            caller.afterwards = lambda: self._offer_to_shadow(result, request.context)
        return result

    def _names(self) -> str:
        return ", ".join(sorted(self._registry.serving))

    def _query(self, request: ScoringRequest, model: Model) -> Query:
        settings = self._settings
        query = Query(
            request.user_id, request.candidates, k=request.k, exclude=request.exclude, explain=request.explain
        )
        replies = len(request.candidates or ())
        if request.context:
            if unknown := request.context.keys() - self._registry.context_names:
                known = ", ".join(sorted(self._registry.context_names)) or "no context"
                raise Refusal("invalid", f"context: no model has {min(unknown)[:64]!r}. They take: {known}")
            query.context = _own_context(model, request.context)
        if request.k is not None:
            replies = min(request.k, len(model.catalogue) if request.candidates is None else replies)
            check_count("k", replies, settings.max_candidates, "--max-candidates")
            query.filter, query.most_work = request.filter, settings.max_rank_work
            query.similar_to = request.similar_to
        if request.explain and replies * model.rule.length > MOST_ATTENTION_WEIGHTS:
            most = MOST_ATTENTION_WEIGHTS // model.rule.length
            raise Refusal(
                "too_large", f"explain: {model.name} explains {most:,} scores at most. Ask for fewer"
            )
        return query

    async def _add_history(self, query: Query, request: ScoringRequest, loaded: Loaded) -> bool:
        """True if the history is missing or partial, because the store is down or has lost its data."""
        rule = loaded.model.rule
        try:
            if request.history is not None:
                query.history = seen = request.history
            elif loaded.cursor is None:
                raise StoreUnavailable(f"the store at {self._store.description} has not answered yet")
            elif request.exclude_seen:
                async with self.admission.reads.queue(self._store.shard(query.user_id)):
                    events = await self._store.events(query.user_id)
                seen = [event.item_id for event in events]
                query.history = [event.item_id for event in events if rule.keeps(event.behavior)]
            else:
                async with self.admission.reads.queue(self._store.shard(query.user_id)):
                    query.history = await self._store.history(query.user_id, rule)
        except StoreUnavailable:
            if self._settings.when_store_down == "fail":
                raise
            return True
        if request.exclude_seen:
            query.exclude = [*query.exclude, *seen]
        return self.store_emptied and request.history is None

    def _offer_to_shadow(self, live: Result, context: Attributes | None) -> None:
        shadow = self._registry.serving[self._settings.shadow].model
        query = replace(live.query, context=_own_context(shadow, context or {}))
        self._shadow.offer(shadow, live.model.name, query, live.answer)


def _own_context(model: Model, context: Attributes) -> Attributes:
    """Without the names that only other models take."""
    return {name: context[name] for name in model.context_names if name in context}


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
