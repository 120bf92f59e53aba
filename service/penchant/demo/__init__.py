"""The demo shop: two trained models, and the histories of a few shoppers.

`python -m penchant_train.demo` makes the files beside this one. The events ship as a file, and are not
simulated at each start, because another release of NumPy may draw other numbers than the models saw.
"""

import csv
from pathlib import Path

from penchant.records.history import Event

MODELS = Path(__file__).with_name("models")
EVENTS = Path(__file__).with_name("events.csv")
NAMESPACE = "demo"  # always, so that made-up shoppers never mix with real ones in a shared store


def events() -> list[Event]:
    with EVENTS.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    return [Event(user, int(time), item, behavior) for user, item, time, behavior in rows]
