"""The /v1 routes."""

from datetime import timedelta
from typing import Any

from fastapi import Response

from penchant.history import Event
from penchant.http import schemas
from penchant.http.responses import OrjsonResponse
from penchant.http.routes import (
    FULL_KEY,
    SCORING_KEY,
    CurrentExchange,
    CurrentService,
    HotRoute,
    PathId,
    new_router,
)
from penchant.http.tracing import report_stages
from penchant.http.values import EPOCH
from penchant.model import Model
from penchant.serving import metrics
from penchant.serving.refusals import Refusal
from penchant.serving.request import ScoringRequest
from penchant.serving.service import Service
from penchant.stores import check_timestamp

hot = new_router("v1", HotRoute)
router = new_router("v1")

MILLISECONDS = range(-62_135_596_800_000, 253_402_300_800_000)  # the years 1 to 9999
USER = "/v1/users/{user_id:penchant_id}"


@hot.post("/v1/score", dependencies=[SCORING_KEY], response_model=schemas.ScoreReply)
async def score(body: schemas.ScoreRequest, exchange: CurrentExchange) -> Response:
    """A probability for each candidate, in their order."""
    return await _answer(body.for_serving(), exchange)


@hot.post("/v1/rank", dependencies=[SCORING_KEY], response_model=schemas.RankReply)
async def rank(body: schemas.RankRequest, exchange: CurrentExchange) -> Response:
    """The best `k` of the candidates, or of the whole catalogue."""
    return await _answer(body.for_serving(), exchange)


@hot.post("/v1/events", dependencies=[FULL_KEY], response_model=schemas.Accepted)
async def add_events(body: schemas.EventsRequest, exchange: CurrentExchange) -> Response:
    """Store what users did. Once this is answered, every later read sees the events."""
    timed, untimed = [], []
    for position, event in enumerate(body.events):
        if event.timestamp is None:
            untimed.append(Event(event.user_id, 0, event.item_id, event.behavior))
        else:
            _check_time(event.timestamp, position)
            timed.append(Event(event.user_id, event.timestamp, event.item_id, event.behavior))
    if timed:
        await exchange.service.store.add(timed)
    if untimed:  # last, because only these would be stored twice by a retry
        await exchange.service.store.append(untimed)
    metrics.EVENTS.inc(len(body.events))
    if unread := exchange.service.registry.count_unread(event.behavior for event in body.events):
        metrics.UNREAD_EVENTS.inc(unread)
    return OrjsonResponse({"accepted": len(body.events)})


@router.get(f"{USER}/history", dependencies=[FULL_KEY], response_model_exclude_defaults=True)
async def history(user_id: PathId, service: CurrentService) -> schemas.HistoryReply:
    """A user's newest events, up to the look-back limit, oldest first."""
    events = await service.store.events(user_id)
    return schemas.HistoryReply(user_id=user_id, events=list(map(_shown, events)))


@router.delete(USER, dependencies=[FULL_KEY])
async def delete_user(user_id: PathId, service: CurrentService) -> schemas.Deleted:
    """Remove all of a user's events. A trained user vector stays in its bundle until retraining."""
    await service.store.delete_user(user_id)
    return schemas.Deleted(deleted=user_id)


@router.get("/v1/models", dependencies=[SCORING_KEY], response_model=schemas.ModelsReply)
async def models(service: CurrentService) -> dict[str, Any]:
    """What serves now."""
    serving = service.registry.serving
    return {"models": [_info(serving[name].model, service) for name in sorted(serving)]}


async def _answer(request: ScoringRequest, exchange: CurrentExchange) -> Response:
    result = await exchange.service.scorer.answer(request, exchange)
    return OrjsonResponse(
        result.reply(exchange.request_id), 200, report_stages(result, exchange.scope["app"])
    )


def _check_time(timestamp: int, position: int) -> None:
    try:
        if timestamp not in MILLISECONDS:
            raise ValueError("this is outside the years 1 to 9999. Send seconds or milliseconds")
        check_timestamp(timestamp)
    except ValueError as error:
        raise Refusal("invalid", f"events[{position}].timestamp: {error}") from None


def _shown(event: Event) -> schemas.HistoryEvent:
    # Another writer to the store may have used a time that no calendar shows.
    milliseconds = min(max(event.timestamp, MILLISECONDS[0]), MILLISECONDS[-1])
    timestamp = EPOCH + timedelta(milliseconds=milliseconds)
    return schemas.HistoryEvent(item_id=event.item_id, timestamp=timestamp, behavior=event.behavior)


def _info(model: Model, service: Service) -> dict[str, Any]:
    manifest, split = model.manifest, service.scorer.split
    return {
        "name": model.name,
        "version": model.version,
        "kind": manifest.kind,
        "engine": model.engine.name,
        "device": model.engine.device,
        "precision": model.engine.precision,
        "default": split.shares.get(model.name) == 1,
        "traffic_share": split.shares.get(model.name, 0.0),
        "shadow": model.name == service.settings.shadow,
        "pinned": model.name in service.registry.pinned,
        "scores": "click_rate" if manifest.labels == "impressions" else "rank_only",
        "labels": manifest.labels,
        "history_length": model.rule.length,
        "behaviors": model.rule.behaviors,
        "context": sorted(model.context_names),
        "items": len(model.catalogue),
        "metrics": manifest.metrics,
    }
