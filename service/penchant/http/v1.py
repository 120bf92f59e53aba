"""The /v1 routes."""

from datetime import timedelta
from typing import Any

from starlette.responses import Response

from penchant.history import Event, Item
from penchant.http import schemas
from penchant.http.auth import Access
from penchant.http.errors import Refusal
from penchant.http.routing import Call, Router, json_response
from penchant.http.values import EPOCH, by_column_name, check_id
from penchant.model import Model
from penchant.serving import metrics
from penchant.serving.service import Service
from penchant.stores import check_timestamp

router = Router()

MILLISECONDS = range(-62_135_596_800_000, 253_402_300_800_000)  # the years 1 to 9999


@router.post("/v1/score", Access.SCORE, body=schemas.ScoreRequest, reply=schemas.ScoreReply)
async def score(call: Call) -> Response:
    """A probability for each candidate, in their order."""
    result = await call.service.scorer.answer(call.parsed, call)
    return json_response(result.reply(call.request_id), headers={"server-timing": result.server_timing()})


@router.post("/v1/rank", Access.SCORE, body=schemas.RankRequest, reply=schemas.RankReply)
async def rank(call: Call) -> Response:
    """The best `k` of the candidates, or of the whole catalogue."""
    return await score(call)


@router.post("/v1/events", Access.FULL, body=schemas.EventsRequest, reply=schemas.Accepted)
async def add_events(call: Call) -> Response:
    """Store what users did. Once this is answered, every later read sees the events."""
    service, sent = call.service, call.parsed.events
    events = []
    for position, event in enumerate(sent):
        timestamp = event.timestamp
        if timestamp is None:
            timestamp = service.stamps.next(event.user_id)
        else:
            _check_time(timestamp, position)
        events.append(Event(event.user_id, timestamp, event.item_id, event.behavior))
    if events:
        await service.store.add(events)
    metrics.EVENTS.inc(len(events))
    return json_response({"accepted": len(events)})


@router.post("/v1/items", Access.FULL, body=schemas.ItemsRequest, reply=schemas.Accepted)
async def put_items(call: Call) -> Response:
    """Add items, or change their attributes or availability. Every worker follows within seconds."""
    items = [_item(change, position) for position, change in enumerate(call.parsed.items)]
    if items:
        await call.service.store.put_items(items)
    return json_response({"accepted": len(items)})


@router.get("/v1/users/{user_id:path}/history", Access.FULL, reply=schemas.HistoryReply)
async def history(call: Call) -> Response:
    """A user's newest events, up to the look-back limit, oldest first."""
    user_id = _user_id(call)
    events = await call.service.store.events(user_id)
    return json_response({"user_id": user_id, "events": list(map(_shown, events))})


@router.delete("/v1/users/{user_id:path}", Access.FULL, reply=schemas.Deleted)
async def delete_user(call: Call) -> Response:
    """Remove all of a user's events. A trained user vector stays in its bundle until retraining."""
    user_id = _user_id(call)
    await call.service.store.delete_user(user_id)
    return json_response({"deleted": user_id})


@router.get("/v1/models", Access.SCORE, reply=schemas.ModelsReply)
async def models(call: Call) -> Response:
    """What serves now."""
    serving = call.service.registry.serving
    return json_response({"models": [_info(serving[name].model, call.service) for name in sorted(serving)]})


def _check_time(timestamp: int, position: int) -> None:
    try:
        if timestamp not in MILLISECONDS:
            raise ValueError("this is outside the years 1 to 9999. Send seconds or milliseconds")
        check_timestamp(timestamp)
    except ValueError as error:
        raise Refusal("invalid", f"events[{position}].timestamp: {error}") from None


def _item(change: schemas.ItemChange, position: int) -> Item:
    try:
        attributes = by_column_name(change.model_extra or {})
        if misspelled := attributes.keys() & {"item_id", "available"}:
            raise ValueError(f"write the field {min(misspelled)} in exactly this way")
    except ValueError as error:
        raise Refusal("invalid", f"items[{position}]: {error}") from None
    return Item(change.item_id, attributes, change.available)


def _user_id(call: Call) -> str:
    try:
        return check_id(call.params["user_id"])
    except ValueError as error:
        raise Refusal("invalid", f"user_id: {error}") from None


def _shown(event: Event) -> dict[str, Any]:
    # Another writer to the store may have used a time that no calendar shows.
    milliseconds = min(max(event.timestamp, MILLISECONDS[0]), MILLISECONDS[-1])
    shown = {"item_id": event.item_id, "timestamp": EPOCH + timedelta(milliseconds=milliseconds)}
    return shown | {"behavior": event.behavior} if event.behavior else shown


def _info(model: Model, service: Service) -> dict[str, Any]:
    manifest, choice = model.manifest, service.scorer.choice
    return {
        "name": model.name,
        "version": model.version,
        "kind": manifest.kind,
        "engine": model.engine.name,
        "device": model.engine.device,
        "default": choice.shares.get(model.name) == 1,
        "traffic_share": choice.shares.get(model.name, 0.0),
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
