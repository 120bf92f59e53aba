"""A ranking that may be recorded as an impression: for /v1/rank, /v1/similar and `penchant rank`."""

import hashlib
from dataclasses import replace
from typing import Any, cast

import numpy as np
from pydantic_core import to_json

from penchant.bundles.features import spelling
from penchant.errors import StoreUnavailable, UserError
from penchant.records.history import Attributes, Impression
from penchant.records.item_values import Features, features_of
from penchant.records.timestamps import now_ms
from penchant.serving import metrics
from penchant.serving.refusals import Refusal
from penchant.serving.request import Caller, ScoringRequest
from penchant.serving.scoring import Result
from penchant.serving.service import Service
from penchant.serving.traffic_split import Assignment
from penchant.stores import check_timestamp


async def answer_page(service: Service, request: ScoringRequest, caller: Caller, request_id: str) -> Result:
    if not request.record:
        return await service.scorer.answer(request, caller)
    timestamp = stored_time(request.timestamp, "timestamp")
    result = await service.scorer.answer(request, caller)
    if result.unknown_context:
        metrics.UNKNOWN_CONTEXT.inc()
    page = _impression(request, result, timestamp, request_id)
    try:
        first = await service.recorder.add_ranking(page)
    except StoreUnavailable:
        if service.settings.when_store_down == "fail":
            raise
        return result._replace(degraded=True)
    return result if first is page else _as_first_served(result, first)


def _impression(request: ScoringRequest, result: Result, timestamp: int, request_id: str) -> Impression:
    answer, model, first = result.answer, result.model, request.first_position
    scores, goals = cast(Any, (answer.scores, answer.goals))  # the store takes arrays as they are
    is_retryable = request.timestamp is not None
    return Impression(
        request.user_id,
        timestamp,
        answer.items,
        positions=list(range(first, first + len(answer.items))) if first else None,
        scores=scores,
        context=spelled_context(request.context),
        request_id=request_id,
        model=model.name,
        version=model.version,
        request_hash=hashlib.blake2b(to_json(request), digest_size=6).hexdigest() if is_retryable else None,
        predicts=model.manifest.predicts,
        goals=goals or None,
        features=spelled_features(features_of(answer.items, request.features, request.candidates or ())),
        explored=answer.explored or None,
        **result.assignment._asdict(),
    )


def _as_first_served(result: Result, first: Impression) -> Result:
    """The first attempt has moved the signals, so a new ranking would record items that nobody saw."""
    chances = first.explored or {}
    answer = replace(
        result.answer,
        items=list(first.items),
        scores=np.array(first.scores, np.float32),
        goals={goal: np.array(each, np.float32) for goal, each in (first.goals or {}).items()},
        explored={item: chances[item] for item in first.items if item in chances},
    )
    if answer.items != list(result.answer.items):
        answer.attention = answer.signals = answer.contributions = None
    if answer.values is not None:
        answer.values = result.model.values(result.query, answer)
    assignment = Assignment(first.test, first.arm, first.traffic_share)
    return result._replace(answer=answer, assignment=assignment, first_attempt=first)


def spelled_context(context: Attributes | None) -> dict[str, str] | None:
    """As text, which is how a dump holds it and a model reads it."""
    return {
        name: text for name, value in (context or {}).items() if name and (text := spelling(value))
    } or None


def spelled_features(features: Features) -> dict[str, list[str | None]] | None:
    return {name: [spelling(value) or None for value in values] for name, values in features.items()} or None


def stored_time(timestamp: int | None, field: str) -> int:
    if timestamp is None:
        return now_ms()
    try:
        check_timestamp(timestamp)
    except UserError as error:
        raise Refusal("invalid", f"{field}: {error}") from None
    return timestamp
