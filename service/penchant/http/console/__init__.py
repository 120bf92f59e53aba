"""The console at /: a static page, and the little that it needs beyond /v1."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastapi.responses import HTMLResponse, Response

from penchant.bundles.features import spelling
from penchant.http.routes import FULL_KEY, CurrentService, new_router
from penchant.http.schemas import Body
from penchant.http.values import Id, Ids
from penchant.records.timestamps import now_ms
from penchant.serving.refusals import Refusal
from penchant.serving.service import Service
from penchant.serving.settings import Settings
from penchant.stores.reading import events_of

router = new_router("console")

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
ASSETS = {path.name: MEDIA_TYPES[path.suffix] for path in STATIC.iterdir() if path.suffix in MEDIA_TYPES}
# Trusted Types make the browser itself refuse any string that a script tries to use as markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
USERS_OFFERED = 50
ITEMS_OFFERED = 12
ITEMS_SEARCHED = 200
EVENTS_SHOWN = 200
MOST_LABELS = 2000


class DemoSettings(Settings):
    """Marks a server whose data is made up, where the console may write without asking."""


class UserRequest(Body):
    user_id: Id


class LabelsRequest(Body):
    item_ids: Ids


@router.get("/", response_class=HTMLResponse)
async def console_page() -> Response:
    content = (STATIC / "index.html").read_bytes()
    return Response(content, headers={"content-security-policy": POLICY}, media_type="text/html")


@router.get("/console/static/{file}", response_class=Response)
async def console_asset(file: str) -> Response:
    if file not in ASSETS:
        raise Refusal("unknown_path", "there is no such file")
    return Response((STATIC / file).read_bytes(), media_type=ASSETS[file])


@router.get("/console/start", dependencies=[FULL_KEY])
async def console_start(service: CurrentService) -> dict[str, Any]:
    """Some users to pick from, and an item from each of a few categories."""
    catalogue = next(iter(service.registry.serving.values())).model.catalogue
    on_sale = [item for item in catalogue.vocabulary.ids[:ITEMS_SEARCHED] if catalogue.is_available(item)]
    by_category = {
        label["category"] or label["item_id"]: label for label in _labels(service, reversed(on_sale))
    }
    return {
        "demo": isinstance(service.settings, DemoSettings),
        "users": await service.store.sample_users(USERS_OFFERED),
        "items": [by_category[category] for category in sorted(by_category)[:ITEMS_OFFERED]],
    }


@router.post("/console/history", dependencies=[FULL_KEY])
async def console_history(body: UserRequest, service: CurrentService) -> dict[str, Any]:
    """The id travels in the body, because a browser cannot put the ids "." and ".." in a path."""
    events = await events_of(service.store, body.user_id, EVENTS_SHOWN + 1)
    shown = [dict(zip(event._fields[:4], event, strict=False)) for event in events[-EVENTS_SHOWN:]]
    return {"events": shown, "more": len(events) > len(shown), "now": now_ms()}


@router.post("/console/labels", dependencies=[FULL_KEY])
async def console_labels(body: LabelsRequest, service: CurrentService) -> dict[str, Any]:
    if len(body.item_ids) > MOST_LABELS:
        raise Refusal("too_large", f"item_ids: send at most {MOST_LABELS:,}")
    return {"items": _labels(service, body.item_ids)}


def _labels(service: Service, item_ids: Iterable[str]) -> list[dict[str, Any]]:
    """Each item's title and category, from whichever model knows them."""
    catalogues = [loaded.model.catalogue for loaded in service.registry.serving.values()]

    def label(item_id: str) -> dict[str, Any]:
        known = [catalogue.attributes(item_id) for catalogue in catalogues]
        return {"item_id": item_id} | {
            name: next(filter(None, (spelling(attributes.get(name)) for attributes in known)), "")
            for name in ("title", "category")
        }

    return list(map(label, item_ids))
