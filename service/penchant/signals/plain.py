"""Signals as people read them. `measure` gives logarithms, and this takes them back."""

import numpy as np

from penchant.signals.measure import NAMES

_AGES = ("_age", "_last_shown", "_first_shown", "_last_event")
_PLAIN_NAMES = [name + "_seconds" * name.endswith(_AGES) for name in NAMES]
_IS_ODDS = np.array(["_rate" in name for name in NAMES])


def _added(name: str) -> float:
    """What went under the logarithm beside the value, so that it is never that of 0."""
    is_ratio = "_rate" in name or "_lift" in name or "_share" in name
    if is_ratio or name in ("pair_shown", "pair_events", "category_shown"):
        return 0
    return 0.01 if name == "pair_events_30d" else 1


_ADDED = np.array([_added(name) for name in NAMES])


def in_plain_units(signals: np.ndarray) -> list[dict[str, float]]:
    """signals: [C, COUNT] -> counts, seconds, rates and ratios by name, less those that are missing"""
    values = np.maximum(np.exp(signals, dtype=float) - _ADDED, 0)
    values = np.where(_IS_ODDS, values / (1 + values), values).round(7)
    return [
        {name: float(f"{value:.4g}") for name, value in zip(_PLAIN_NAMES, row, strict=True) if value == value}
        for row in values.tolist()
    ]
