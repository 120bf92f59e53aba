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
EVENTS = 45_000
SHOPPERS_SHIPPED = 24
# Both models read as much, and predict the very next click, so that the console compares like with like.
SHAPE: dict[str, Any] = {"history_length": 20, "width": 48, "horizon": 1, "reach": 0}


def build(folder: Path, shop: Shop = SHOP, events: int = EVENTS) -> None:
    """Replace the models and the events in `folder`, once both models have trained."""
    catalogue, log = shop.catalogue(), shop.events(events)
    shipped = log["user_id"] < SHOPPERS_SHIPPED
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
    write(folder / demo.EVENTS.name, {name: column[shipped] for name, column in log.items()})


if __name__ == "__main__":
    build(demo.MODELS.parent)
