"""Make the files that `penchant demo` serves: `python -m penchant_train.demo`."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from penchant import demo
from penchant.simulation import Columns, Shop, write
from penchant_train.data.loading import Sources
from penchant_train.training.pipeline import train

SHOP = Shop(users=1500, items=240)
PAGES = 80_000
SHOPPERS_SHIPPED = 24
# Both models read as much, and also learn the very next click, so the console compares like with like.
SHAPE: dict[str, Any] = {"history_length": 20, "width": 32, "auxiliary_weight": 1.0, "horizon": 1, "reach": 0}


def build(folder: Path, shop: Shop = SHOP, pages: int = PAGES) -> None:
    """Replace the models and the events in `folder`, once both models have trained."""
    catalogue, shown = shop.catalogue() | {"price": shop.prices()}, shop.pages(pages)
    bought = shop.purchases(shown)
    del shown["click_rate"]
    catalogue["item_id"] = np.array(
        [re.sub("[^a-z0-9 ]", "", title.lower()).replace(" ", "-") for title in catalogue["title"]]
    )
    # The first shoppers are made those with a history to show.
    clicks = np.bincount(shown["user_id"], shown["label"], shop.users)
    numbers = np.argsort(np.argsort(clicks < SHAPE["history_length"], kind="stable"))
    shoppers = np.array([f"shopper-{number + 1:02}" for number in numbers])
    for log in (shown, bought):
        log["user_id"], log["item_id"] = shoppers[log["user_id"]], catalogue["item_id"][log["item_id"]]
    with tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        events = [write(Path(scratch, "shown.csv"), shown), write(Path(scratch, "bought.csv"), bought)]
        items = write(Path(scratch, "items.csv"), catalogue)
        sources = Sources(events, items, item_features=["price"], goals=["buy"])
        bundles = {
            kind: train(sources, kind, Path(scratch), device="cpu", **SHAPE)["bundle"]
            for kind in ("dien", "rtcn")
        }
        for kind, bundle in bundles.items():
            model = folder / demo.MODELS.name / kind
            shutil.rmtree(model, ignore_errors=True)
            shutil.copytree(bundle, model / "1", copy_function=shutil.copyfile)
    write(folder / demo.EVENTS.name, _events_of(shoppers[numbers < SHOPPERS_SHIPPED], shown, bought))


def _events_of(shoppers: np.ndarray, shown: Columns, bought: Columns) -> Columns:
    clicked = {name: column[shown["label"] == 1] for name, column in shown.items()}
    clicked["behavior"] = np.full(len(clicked["label"]), "")
    names = "user_id", "item_id", "timestamp", "behavior"
    events = {name: np.r_[clicked[name], bought[name]] for name in names}
    order = np.lexsort((events["timestamp"], events["user_id"]))
    order = order[np.isin(events["user_id"][order], shoppers)]
    return {name: column[order] for name, column in events.items()}


if __name__ == "__main__":
    build(demo.MODELS.parent)
