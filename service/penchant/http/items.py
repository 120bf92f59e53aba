"""The /v1 routes of the catalogue."""

from typing import Any

from penchant.bundles.features import Feature
from penchant.errors import UserError
from penchant.http import replies, schemas
from penchant.http.routes import FULL_KEY, CurrentService, PathId, new_router
from penchant.http.values import by_column_name
from penchant.records.history import Item
from penchant.records.names import column_name
from penchant.serving.refusals import Refusal

router = new_router("v1")

ITEM = "/v1/items/{item_id:penchant_id}"


@router.post("/v1/items", dependencies=[FULL_KEY], response_model_exclude_defaults=True)
async def put_items(body: schemas.ItemsRequest, service: CurrentService) -> replies.ItemsReply:
    """Add items, or change their attributes or availability. Every worker follows within seconds."""
    features = [
        feature
        for loaded in service.registry.serving.values()
        for feature in loaded.model.manifest.item_features
    ]
    items = [_checked(change, position, features) for position, change in enumerate(body.items)]
    dropped = await service.store.put_items(items) if items else []
    return replies.ItemsReply(accepted=len(items) - len(dropped), still_deleted=list(dict.fromkeys(dropped)))


@router.get(ITEM, dependencies=[FULL_KEY], response_model=replies.ItemReply)
async def get_item(item_id: PathId, service: CurrentService) -> dict[str, Any]:
    """What the models were trained with, under every change that has been stored since."""
    known = [loaded.model.catalogue.as_trained(item_id) for loaded in service.registry.serving.values()]
    sources = [item for item in (*known, await service.store.item(item_id)) if item]
    if not sources or sources[-1].is_deletion:
        raise Refusal("unknown_item", "item_id: there is no such item")
    attributes: dict[str, Any] = {}
    available = True
    for item in sources:
        given = [name for name in item.attributes if not name.startswith("_")]  # the others are the server's
        attributes |= {column_name(name): item.attributes[name] for name in given}
        available = available if item.available is None else item.available
    present = {name: value for name, value in attributes.items() if value is not None}
    return {"item_id": item_id, "available": available, **present}


@router.delete(ITEM, dependencies=[FULL_KEY])
async def delete_item(item_id: PathId, service: CurrentService) -> replies.Deleted:
    """Drop an item's attributes, and keep it out of every list, even of a model that was trained on it."""
    await service.store.put_items([Item.deletion(item_id)])
    return replies.Deleted(deleted=item_id)


def _checked(change: schemas.ItemChange, position: int, features: list[Feature]) -> Item:
    try:
        attributes = by_column_name(change.model_extra or {})
        if misspelled := attributes.keys() & {"item_id", "available"}:
            raise ValueError(f"write the field {min(misspelled)} in exactly this way")
    except ValueError as error:
        raise Refusal("invalid", f"items[{position}]: {error}") from None
    for feature in features:
        try:
            if feature.name in attributes:
                feature.check(attributes[feature.name])
        except UserError as error:
            raise Refusal("invalid", f"items[{position}].{feature.name}: {error}") from None
    return Item(change.item_id, attributes, change.available)
