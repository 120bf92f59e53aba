"""The /v1 routes."""

from datetime import timedelta
from typing import Any

from fastapi import Response

from penchant.http import replies, schemas
from penchant.http.auth import Access
from penchant.http.responses import OrjsonResponse
from penchant.http.routes import (
    FULL_KEY,
    SCORING_KEY,
    CurrentExchange,
    CurrentService,
    PathId,
    new_router,
)
from penchant.http.tracing import report_stages
from penchant.records.feedback import CLICK
from penchant.records.history import Event, Impression
from penchant.records.item_values import read_features
from penchant.records.timestamps import EPOCH, MILLISECONDS
from penchant.scoring.model import Model
from penchant.serving import metrics
from penchant.serving.pages import answer_page, spelled_context, spelled_features, stored_time
from penchant.serving.refusals import Refusal
from penchant.serving.scoring import Result
from penchant.serving.service import Service
from penchant.stores.reading import events_of

hot = new_router("v1")
router = new_router("v1")

USER = "/v1/users/{user_id:penchant_id}"


@hot.post("/v1/score", dependencies=[SCORING_KEY], response_model=replies.ScoreReply)
async def score(body: schemas.ScoreRequest, exchange: CurrentExchange) -> Response:
    """A probability for each candidate, in their order."""
    return _reply(await exchange.service.scorer.answer(body.for_serving(), exchange), exchange)


@hot.post("/v1/rank", dependencies=[SCORING_KEY], response_model=replies.RankReply)
async def rank(body: schemas.RankRequest, exchange: CurrentExchange) -> Response:
    """The best `k` of the candidates, or of the whole catalogue."""
    return await _page(body, exchange)


@hot.post("/v1/similar", dependencies=[SCORING_KEY], response_model=replies.SimilarReply)
async def similar(body: schemas.SimilarRequest, exchange: CurrentExchange) -> Response:
    """The `k` items that go best with one item, or with a basket."""
    return await _page(body, exchange)


@hot.post("/v1/events", dependencies=[FULL_KEY], response_model=replies.Accepted)
async def add_events(body: schemas.EventsRequest, exchange: CurrentExchange, wait: bool = False) -> Response:
    """Store what users did. Once this is answered, every later read sees the events.

    With `wait`, the answer also waits until this server's signals hold them, and all earlier writes.
    """
    timed, untimed = [], []
    for position, event in enumerate(body.events):
        what = event.item_id, event.behavior, event.request_id, event.value
        if event.timestamp is None:
            untimed.append(Event(event.user_id, 0, *what))
        else:
            stored_time(event.timestamp, f"events[{position}].timestamp")
            timed.append(Event(event.user_id, event.timestamp, *what))
    await exchange.service.recorder.add_events(timed, untimed)
    metrics.EVENTS.inc(len(body.events))
    if unread := exchange.service.registry.count_unread(event.behavior for event in body.events):
        metrics.UNREAD_EVENTS.inc(unread)
    if wait:
        await exchange.service.recorder.wait_until_counted()
    return OrjsonResponse({"accepted": len(body.events)})


@hot.post("/v1/impressions", dependencies=[FULL_KEY], response_model=replies.Accepted)
async def add_impressions(
    body: schemas.ImpressionsRequest, exchange: CurrentExchange, wait: bool = False
) -> Response:
    """Store what users were shown. A click stays an event, and may arrive before or after its impression."""
    pages = [
        _posted(page, f"impressions[{at}]", exchange.service) for at, page in enumerate(body.impressions)
    ]
    await exchange.service.recorder.add_impressions(pages)
    if wait:
        await exchange.service.recorder.wait_until_counted()
    return OrjsonResponse({"accepted": len(pages)})


@router.get(f"{USER}/history", dependencies=[FULL_KEY], response_model_exclude_defaults=True)
async def history(user_id: PathId, service: CurrentService) -> replies.HistoryReply:
    """A user's newest events, up to the look-back limit, oldest first."""
    events = await events_of(service.store, user_id)
    return replies.HistoryReply(user_id=user_id, events=list(map(_shown, events)))


@router.post(f"{USER}/merge", dependencies=[FULL_KEY])
async def merge_user(user_id: PathId, body: schemas.MergeRequest, service: CurrentService) -> replies.Merged:
    """Move a session's events and impressions to this user. After a failure, send it again."""
    if body.source == user_id:
        raise Refusal("invalid", "from: this is the user's own id. Name the session that they had before")
    await service.recorder.merge_users(body.source, user_id)
    return replies.Merged(merged=body.source, into=user_id)


@router.delete(USER, dependencies=[FULL_KEY])
async def delete_user(user_id: PathId, service: CurrentService) -> replies.Deleted:
    """Remove a user's events and impressions for good, and stop using their trained vector."""
    await service.recorder.delete_user(user_id)
    return replies.Deleted(deleted=user_id)


@router.get("/v1/models", dependencies=[SCORING_KEY], response_model=replies.ModelsReply)
async def models(service: CurrentService) -> dict[str, Any]:
    """What serves now."""
    serving = service.registry.serving
    return {"models": [_info(serving[name].model, service) for name in sorted(serving)]}


async def _page(body: schemas.PageBody, exchange: CurrentExchange) -> Response:
    if body.record:
        exchange.require(Access.FULL)
    return _reply(
        await answer_page(exchange.service, body.for_serving(), exchange, exchange.request_id), exchange
    )


def _reply(result: Result, exchange: CurrentExchange) -> Response:
    return OrjsonResponse(
        result.reply(exchange.request_id), 200, report_stages(result, exchange.scope["app"])
    )


def _posted(page: schemas.PostedImpression, field: str, service: Service) -> Impression:
    goals = {f"goals.{goal[:64]}": chances for goal, chances in (page.goals or {}).items()}
    for name, values in (("positions", page.positions), ("scores", page.scores), *goals.items()):
        if values is not None and len(values) != len(page.items):
            raise Refusal("invalid", f"{field}.{name}: there must be one for each item")
    split, loaded = service.scorer.split, service.registry.serving.get(page.model or "")
    given = page.model if page.model and page.model == split.model_for(page.user_id) else None
    predicts = loaded.model.manifest.predicts if loaded else CLICK  # a caller's own scores are click rates
    return Impression(
        page.user_id,
        stored_time(page.timestamp, f"{field}.timestamp"),
        page.items,
        context=spelled_context(page.context),
        **{name: getattr(page, name) for name in ("positions", "scores", "request_id", "model", "version")},
        predicts=predicts if page.scores else None,
        goals=page.goals or None,
        features=spelled_features(read_features(page.features or {}, len(page.items), f"{field}.features")),
        **split.assignment(given, page.test, page.arm)._asdict(),
    )


def _shown(event: Event) -> replies.HistoryEvent:
    # Another writer to the store may have used a time that no calendar shows.
    milliseconds = min(max(event.timestamp, MILLISECONDS[0]), MILLISECONDS[-1])
    timestamp = EPOCH + timedelta(milliseconds=milliseconds)
    return replies.HistoryEvent(item_id=event.item_id, timestamp=timestamp, behavior=event.behavior)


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
        "features": sorted(model.feature_names),
        "outcomes": model.outcomes,
        "items": len(model.catalogue),
        "metrics": manifest.metrics,
    }
