"""Ranking a catalogue: which of its items are worth scoring in full."""

import math

import numpy as np

from penchant.bundles.bundle import Manifest
from penchant.catalogue.items import Catalogue
from penchant.errors import TooMuchWork
from penchant.scoring.query import Query
from penchant.scoring.rules import Rules
from penchant.scoring.tiles import Tiles

SHORTLIST = 1000
SMALL = 5  # a catalogue of up to this many shortlists is scored in full
SHORTEST = 100  # below this, a work limit refuses the request rather than shorten the list further
PER_PLACE = 4  # the fewest items in a shortlist, for each that is asked for
TO_EXPLORE = 200  # of the newest items, and as many of all


class Shortlister:
    """Most models add `taste . item` to their logit, and learn that product to find a user's next item."""

    def __init__(
        self, name: str, manifest: Manifest, catalogue: Catalogue, tiles: Tiles, has_taste: bool
    ) -> None:
        self.size = SHORTLIST  # 0 scores every item in full
        self._name, self._manifest, self._catalogue, self._tiles = name, manifest, catalogue, tiles
        self._width = catalogue.candidate.base.shape[1]
        self._has_taste = has_taste
        cost = manifest.cost
        #: The product is all there is to the model, so a shortlist loses nothing.
        self.is_exact = not (cost.per_pair or manifest.signals or cost.per_candidate > self._width)

    def plan(self, count: int, k: int, most_work: int | None = None, has_rules: bool = False) -> int:
        """How many of `count` items to score in full. It is the same for every user."""
        is_exact = self.is_exact and not has_rules
        if not self._has_taste or not (self.size or is_exact):
            return count
        size = k if is_exact else max(self.size, PER_PLACE * k)
        planned = count if count <= SMALL * max(size, self.size) else size
        steps = self._manifest.history.length
        if most_work is not None and not is_exact and self.work(steps, count, planned) > most_work:
            affordable = (most_work - self.work(steps, count, 0)) // self._manifest.cost.of_candidate(steps)
            planned = min(count, size, max(affordable, SHORTEST, PER_PLACE * k))
        return planned

    def work(self, steps: int, count: int, planned: int) -> int:
        """Multiply-adds for `count` items, of which `planned` are scored in full."""
        return self._manifest.cost.of(steps, planned) + (count * self._width if planned < count else 0)

    def choose(
        self, query: Query, rows: np.ndarray, taste: np.ndarray, favoured: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Of the ascending `rows`, those to score in full, and whether a better item may be left out.

        favoured: the rows of items that signals may lift, whatever their product.
        """
        planned = self.plan(len(rows), query.k or len(rows) or 1, query.most_work, query.rules is not None)
        most, steps = query.most_work, self._manifest.history.length
        if most is not None and self.work(steps, len(rows), planned) > most:
            raise TooMuchWork(
                f"candidates: ranking {len(rows):,} items with {self._name} is over the work limit. "
                "Send candidates or a filter, ask a cheaper model such as rtcn, or raise --max-rank-work"
            )
        excluded = places_among(rows, self._catalogue.vocabulary.rows(query.exclude))
        if planned == len(rows):
            return np.delete(rows, excluded), False
        products = self._products(rows, taste)
        products[excluded] = -np.inf
        lists = [best(products, planned), places_among(rows, favoured)]
        if query.rules:
            lists += self._for_rules(query, query.rules, rows, products, planned)
        places = np.unique(np.concatenate(lists))
        return rows[places[products[places] != -np.inf]], not self.is_exact or query.rules is not None

    def _for_rules(
        self, query: Query, rules: Rules, rows: np.ndarray, products: np.ndarray, size: int
    ) -> list[np.ndarray]:
        """Lists of the places of items that the rules may prefer to the likeliest: about `size` in all."""
        from penchant.scoring.arranging import amounts_of, best_under_caps, draws  # Numba is slow to import

        catalogue, k = self._catalogue, query.k or 1
        # A product is roughly the logarithm of a chance, so whatever multiplies the chance adds to it.
        lift = np.zeros_like(products)
        for conditions, by in rules.boosts:
            lift[catalogue.matching(rows, conditions)] += math.log(max(by, 1e-9))
        merits = [products + lift] if rules.boosts else []
        for outcome, weight in (rules.weights or {}).items():
            if isinstance(weight, str):
                worth = lift + np.log(amounts_of(outcome, weight, catalogue, rows, {}).clip(1e-30))
                # But it is not the whole logit, and says less of a goal. So one list trusts it less.
                merits += [worth + products / 4, worth + products]
        lists = [best(merit, max(size // len(merits), k)) for merit in merits]
        if rules.cap:
            lists.append(best_under_caps(rules, catalogue, rows, merits[-1] if merits else products, k))
        if rules.explore:
            step = -(-len(rows) // TO_EXPLORE)
            lot = draws(query, rules.explore + 1)[-1]  # none of the page's own, which must stay independent
            lists.append(np.arange(int(lot * step), len(rows), step))
            lists.append(np.arange(max(len(rows) - TO_EXPLORE, 0), len(rows)))
        return lists

    def _products(self, rows: np.ndarray, taste: np.ndarray) -> np.ndarray:
        from penchant.catalogue.inner_products import add_products  # Numba is slow to import

        products = np.zeros(len(rows), np.float32)
        terms = (taste, self._catalogue.candidate), (np.ones(1, np.float32), self._catalogue.prior)

        def fill(tile: slice) -> None:
            for vector, table in terms:
                add_products(products[tile], rows[tile], vector, False, *table.parts())

        self._tiles.map(fill, len(rows), len(rows), len(rows) * self._width)
        return products


def places_among(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where those of `wanted` that are among the ascending `rows` lie."""
    places = rows.searchsorted(wanted)
    return places[rows.take(places, mode="clip") == wanted] if len(rows) else places[:0]


def best(logits: np.ndarray, k: int) -> np.ndarray:
    """Positions of the k highest, best first, the earlier first among equals, and none at minus infinity."""
    # The k-th highest of a sample is no higher than that of all, and leaves few enough to sort.
    sample = logits[:: max(1, math.isqrt(len(logits) // k) // 2)]
    floor = np.partition(sample, -k)[-k] if k < len(sample) else -np.inf
    contenders = (~(logits < max(floor, np.finfo(np.float32).min))).nonzero()[0]  # NaN stays, to be refused
    return contenders[np.argsort(-logits[contenders], kind="stable")[:k]]
