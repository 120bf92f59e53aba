"""From scored items to a page, by a request's rules. This step knows no model."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numba import types

from penchant.catalogue.items import Catalogue
from penchant.errors import UserError
from penchant.records.item_values import Features
from penchant.scoring.candidates import Candidates
from penchant.scoring.query import Query
from penchant.scoring.rules import Rules
from penchant.signals.counters import SHOWN, SPANS, ItemCounters
from penchant.system.compiling import compile_kernel, inline
from penchant.system.hashing import ABSENT, keys_of, slot_of

EMPTY = -1  # a place on the page
# An item's odds in a draw fall with the cube of its showings plus these few. So five new items get
# nine draws in ten beside 500 that were shown 50 times each.
FEW_SHOWINGS = 5.0
WELL_KNOWN = 100.0  # showings, which a trained item is taken to have had where none are counted
LEAST_ODDS = 0.01  # as a share of the best value, so that an item of no value can still be drawn
NOTHING, NO_VECTORS = np.zeros(0), np.zeros((0, 0), np.float32)


class Page(NamedTuple):
    places: np.ndarray  # [k] among the candidates
    values: np.ndarray  # [k]
    explored: dict[str, float]  # the items that were drawn, each with its chance in its draw


def arrange(
    query: Query,
    catalogue: Catalogue,
    candidates: Candidates,
    chances: Mapping[str, np.ndarray],
    counters: ItemCounters | None,
    closeness: np.ndarray | None,
) -> Page:
    """chances: as for `values_of`; closeness: [C] to a basket, from 0 to 1"""
    rules, (items, rows, _) = query.rules or Rules(), candidates
    values = values_of(rules, catalogue, rows, chances, query.features)
    merits = values if closeness is None else values * np.where(values > 0, closeness, 2 - closeness)
    pins = np.full(query.k or 0, EMPTY)
    for item, place in query.pinned.items():
        with suppress(ValueError):
            pins[place] = items.index(item)
    vectors = catalogue.known_vectors(rows) if rules.diversity else NO_VECTORS
    caps, lots = _caps(rules, catalogue, rows), draws(query, rules.explore or 0)
    shown = _showings(counters, catalogue, candidates) if rules.explore else NOTHING
    terms, size = (merits, *caps, vectors, rules.diversity or 0.0, shown, lots), min(len(pins), len(rows))
    odds = _fill(page := pins.copy(), size, *terms)
    if rules.explore and _length(page) < size:  # the caps ended it before the places of its draws
        size = 0
        while _length(page) > size:  # a drawn item may leave room for more
            size = _length(page)
            odds = _fill(page := pins.copy(), size, *terms)
    explored = {items[page[place]]: odds.item(place) for place in odds.nonzero()[0].tolist()}
    places = page[page != EMPTY]
    return Page(places, values[places], explored)


def _length(page: np.ndarray) -> int:
    return int(np.count_nonzero(page != EMPTY))


def values_of(
    rules: Rules,
    catalogue: Catalogue,
    rows: np.ndarray,
    chances: Mapping[str, np.ndarray],
    features: Features,
) -> np.ndarray:
    """rows: [C]; chances: [C] for each outcome, of which the first is the default -> [C] float64"""
    values = np.zeros(len(rows))
    for outcome, weight in (rules.weights or {next(iter(chances)): 1.0}).items():
        worth = amounts_of(outcome, weight, catalogue, rows, features) if isinstance(weight, str) else weight
        values += chances[outcome] * worth
    for conditions, by in rules.boosts:
        values += np.abs(values) * (catalogue.matching(rows, conditions) * (by - 1))
    return values


def amounts_of(
    outcome: str, name: str, catalogue: Catalogue, rows: np.ndarray, features: Features
) -> np.ndarray:
    """[C] a feature's or else an attribute's numbers, with 0 where there is none"""
    field = f"weights.{outcome}: {name[:64]}"
    if name not in features:
        amounts = catalogue.amounts(rows, name, field)
    else:
        try:
            amounts = np.array([None if value == "" else value for value in features[name]], float)
        except ValueError:
            raise UserError(f"{field}: this needs numbers, and the feature holds text") from None
    return np.where(np.abs(amounts) < 1e30, amounts, 0)


def best_under_caps(
    rules: Rules, catalogue: Catalogue, rows: np.ndarray, values: np.ndarray, k: int
) -> np.ndarray:
    """rows, values: [C] -> the places of the best `k` that the caps allow together"""
    page = np.full(k, EMPTY)
    _fill(page, k, values.astype(float), *_caps(rules, catalogue, rows), NO_VECTORS, 0.0, NOTHING, NOTHING)
    return page[page != EMPTY]


def _caps(rules: Rules, catalogue: Catalogue, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[W, C] keys of the items' capped values, or 0, and [W] the cap on each"""
    keys, limits = [np.zeros((0, len(rows)), np.int64)], []
    for name, most in (rules.cap or {}).items():
        keys.append(catalogue.value_keys(rows, name, f"cap.{name[:64]}"))
        limits += [most] * len(keys[-1])
    return np.concatenate(keys), np.array(limits, np.int64)


def _showings(counters: ItemCounters | None, catalogue: Catalogue, candidates: Candidates) -> np.ndarray:
    shown = counters.take(keys_of(candidates.items))[:, SHOWN + SPANS - 1] if counters else NOTHING
    return np.maximum(shown, 0) if shown.any() else WELL_KNOWN * catalogue.is_trained(candidates.rows)


def draws(query: Query, count: int) -> np.ndarray:
    """Uniform from 0 to 1. They follow from the user and the timestamp, if any, so a retry draws the same."""
    seed = f"{query.user_id}\0{query.timestamp}".encode(errors="surrogatepass")
    noise = os.urandom(4 * count) if query.timestamp is None else hashlib.shake_128(seed).digest(4 * count)
    return np.frombuffer(noise, "<u4") / 2**32


@inline
def _close(item: int, taken: np.ndarray, is_open: np.ndarray, keys: np.ndarray, limits: np.ndarray) -> None:
    """An item is on the page: rule it out, and all that have a value whose cap it fills.

    taken: a table from the keys of values to how many items on the page have them
    """
    is_open[item] = False
    for own in range(len(keys)):
        key = keys[own, item]
        slot = slot_of(taken, key)
        taken[slot, 0] = key
        taken[slot, 1] = max(taken[slot, 1], 0) + 1
        if key != 0 and taken[slot, 1] == limits[own]:
            for other in range(len(keys)):
                for each in range(len(is_open)):
                    is_open[each] &= keys[other, each] != key


@inline
def _product(vectors: np.ndarray, first: int, second: int) -> np.float32:
    total = np.float32(0)
    for place in range(vectors.shape[1]):
        total += vectors[first, place] * vectors[second, place]
    return total


@inline
def _draw(values: np.ndarray, shown: np.ndarray, is_open: np.ndarray, lot: float) -> tuple[int, float]:
    highest = 1e-30
    for item in range(len(values)):
        highest = max(highest, values[item] * is_open[item])
    ends, total = np.empty(len(values)), 0.0
    for item in range(len(values)):
        total += is_open[item] * max(values[item] / highest, LEAST_ODDS) / (FEW_SHOWINGS + shown[item]) ** 3
        ends[item] = total
    for item in range(len(values)):
        if ends[item] > lot * total:
            return item, (ends[item] - (ends[item - 1] if item else 0)) / total
    return EMPTY, 0.0


def _fill_page(
    page: np.ndarray,
    free: int,
    values: np.ndarray,
    keys: np.ndarray,
    limits: np.ndarray,
    vectors: np.ndarray,
    diversity: float,
    shown: np.ndarray,
    lots: np.ndarray,
) -> np.ndarray:
    """Fill the places of `page` that no pin holds, from the top. Returns each place's chance if it was drawn.

    A place goes to the open item with the most (1 - diversity) * value - diversity * likeness. The values
    are scaled to span 1, and likeness is the highest cosine with an item above.
    The last of `free` places, pins included, are drawn.
    """
    count, chances = len(values), np.zeros(len(page))
    is_open, slots = np.ones(count, np.bool_), 2
    while slots < 2 * len(keys) * len(page):
        slots *= 2
    taken = np.full((slots, 2), ABSENT, np.int64)
    for item in page:
        if item != EMPTY:
            _close(item, taken, is_open, keys, limits)
            free -= 1
    scale, scales = 1.0, np.zeros(len(vectors), np.float32)
    if diversity and count:
        scale = max(1 - diversity, 1e-6) / max(values.max() - values.min(), 1e-300)
        for item in range(count):
            scales[item] = 1 / np.sqrt(_product(vectors, item, item) + np.float32(1e-24))
    likeness, compared = np.zeros(count), np.zeros(count, np.intp)
    for place in range(len(page)):
        if page[place] != EMPTY:
            continue
        if 0 < free <= len(lots):
            page[place], chances[place] = _draw(values, shown, is_open, lots[free - 1])
        else:
            best = -np.inf
            for item in range(count):
                # Likeness only grows, so an item that is behind already needs no further comparison.
                if is_open[item] and scale * values[item] - diversity * likeness[item] > best:
                    for above in range(compared[item], place if diversity else 0):
                        cosine = _product(vectors, item, page[above]) * scales[item] * scales[page[above]]
                        likeness[item] = max(likeness[item], cosine)
                    compared[item] = place
                    gain = scale * values[item] - diversity * likeness[item]
                    if gain > best:
                        page[place], best = item, gain
        if page[place] == EMPTY:
            break
        _close(page[place], taken, is_open, keys, limits)
        free -= 1
    return chances


_NUMBERS, _PLACES = types.float64[::1], types.int64[::1]
_fill = compile_kernel(
    _fill_page,
    *(_PLACES, types.int64, _NUMBERS, types.int64[:, ::1], _PLACES),
    *(types.float32[:, ::1], types.float64, _NUMBERS, _NUMBERS),
    reorder_sums=True,
)
