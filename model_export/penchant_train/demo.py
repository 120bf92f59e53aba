"""Make the files that `penchant demo` serves: `python -m penchant_train.demo`."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from penchant import demo
from penchant.simulation import Shop, write
from penchant_train.data.dataset import Sources
from penchant_train.training.pipeline import train

SHOP = Shop(users=1500, items=240)
PAGES = 80_000
SHOPPERS_SHIPPED = 24
# Both models read as much, and also learn the very next click, so the console compares like with like.
SHAPE: dict[str, Any] = {"history_length": 20, "width": 32, "auxiliary_weight": 1.0, "horizon": 1, "reach": 0}


def build(folder: Path, shop: Shop = SHOP, pages: int = PAGES) -> None:
    """Replace the models and the events in `folder`, once both models have trained."""
    catalogue, log = shop.catalogue(), shop.pages(pages)
    # The first shoppers are made those with a history to show.
    clicks = np.bincount(log["user_id"], log["label"], shop.users)
    log["user_id"] = np.argsort(np.argsort(clicks < SHAPE["history_length"], kind="stable"))[log["user_id"]]
    shipped = (log["user_id"] < SHOPPERS_SHIPPED) & (log["label"] == 1)
    del log["click_rate"]
    catalogue["item_id"] = np.array(
        [re.sub("[^a-z0-9 ]", "", title.lower()).replace(" ", "-") for title in catalogue["title"]]
    )
    log["item_id"] = catalogue["item_id"][log["item_id"]]
    log["user_id"] = np.array([f"shopper-{user + 1:02}" for user in range(shop.users)])[log["user_id"]]
    with tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        sources = Sources(
            write(Path(scratch, "events.csv"), log), write(Path(scratch, "items.csv"), catalogue)
        )
        bundles = {
            kind: train(sources, kind, Path(scratch), device="cpu", **SHAPE)["bundle"]
            for kind in ("dien", "rtcn")
        }
        for kind, bundle in bundles.items():
            model = folder / demo.MODELS.name / kind
            shutil.rmtree(model, ignore_errors=True)
            shutil.copytree(bundle, model / "1", copy_function=shutil.copyfile)
    write(
        folder / demo.EVENTS.name, {name: log[name][shipped] for name in ("user_id", "item_id", "timestamp")}
    )


if __name__ == "__main__":
    build(demo.MODELS.parent)
