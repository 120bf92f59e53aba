"""The console at /: a static page, and the little that it needs beyond /v1."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from starlette.responses import Response

from penchant.features import spelling
from penchant.http.auth import Access
from penchant.http.errors import Refusal
from penchant.http.routing import Call, Router, json_response
from penchant.http.schemas import Body
from penchant.http.values import Id, Ids
from penchant.serving.service import Service
from penchant.serving.settings import Settings

router = Router()

STATIC = Path(__file__).with_name("static")
ASSETS = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "views.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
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


@router.get("/", Access.OPEN)
async def page(call: Call) -> Response:
    content = (STATIC / "index.html").read_bytes()
    return Response(content, headers={"content-security-policy": POLICY}, media_type="text/html")


@router.get("/console/static/{file}", Access.OPEN)
async def asset(call: Call) -> Response:
    name = call.params["file"]
    if name not in ASSETS:
        raise Refusal("unknown_path", "there is no such file")
    return Response((STATIC / name).read_bytes(), media_type=ASSETS[name])


@router.get("/console/start", Access.FULL)
async def start(call: Call) -> Response:
    """Some users to pick from, and an item from each of a few categories."""
    service = call.service
    catalogue = next(iter(service.registry.serving.values())).model.catalogue
    on_sale = [item for item in catalogue.vocabulary.ids[:ITEMS_SEARCHED] if catalogue.is_available(item)]
    by_category = {
        label["category"] or label["item_id"]: label for label in _labels(service, reversed(on_sale))
    }
    return json_response(
        {
            "demo": isinstance(service.settings, DemoSettings),
            "users": await service.store.sample_users(USERS_OFFERED),
            "items": [by_category[category] for category in sorted(by_category)[:ITEMS_OFFERED]],
        }
    )


@router.post("/console/history", Access.FULL, body=UserRequest)
async def history(call: Call) -> Response:
    """The id travels in the body, because a browser cannot put the ids "." and ".." in a path."""
    events = await call.service.store.events(call.parsed.user_id, EVENTS_SHOWN + 1)
    shown = [event._asdict() for event in events[-EVENTS_SHOWN:]]
    return json_response({"events": shown, "more": len(events) > len(shown)})


@router.post("/console/labels", Access.FULL, body=LabelsRequest)
async def labels(call: Call) -> Response:
    if len(call.parsed.item_ids) > MOST_LABELS:
        raise Refusal("too_large", f"item_ids: send at most {MOST_LABELS:,}")
    return json_response({"items": _labels(call.service, call.parsed.item_ids)})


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
