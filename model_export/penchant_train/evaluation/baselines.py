"""The simple methods that a model must beat. They learn from the past, and read live histories."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg, sparse

from penchant.catalogue.vocabulary import RESERVED
from penchant.records.feedback import DAY
from penchant.signals import counters
from penchant.system.hashing import keys_of
from penchant_train.evaluation.holdout import Holdout
from penchant_train.evaluation.replay import Timeline, UserRows, Visit, item_ids

PRIOR_IMPRESSIONS = 20  # an item's click rate starts as this many impressions at a broader rate
RECENT, NEIGHBOURS = 20, 200  # the events that a collaborative filter starts from, and the users who vote
LONGEST_HISTORY = 5000
REPEAT_HALF_LIFE, TIE_WEIGHT = 60 * DAY, 1e-3
RIDGE, EASE_ITEMS = 300, 4000  # its time grows with the cube of the items


class Baseline(ABC):
    gives_probabilities = False

    def __init__(self, holdout: Holdout) -> None:
        log, past = holdout.log, ~holdout.held
        self._log, self._items = log, log.items.vocabulary
        self._clicks = np.bincount(log.item[log.is_click & past], minlength=self._items.size)
        self._by_popularity = RESERVED + np.argsort(-self._clicks[RESERVED:], kind="stable")

    @abstractmethod
    def _scores(self, visit: Visit, rows: np.ndarray) -> np.ndarray:
        """rows: [C] of items -> [C]"""

    def score(self, visit: Visit, candidates: Sequence[str]) -> np.ndarray:
        return self._scores(visit, self._items.rows(candidates))

    def places(self, visit: Visit, items: Sequence[str]) -> np.ndarray:
        """The more popular comes first among equals. An item with no score and no click has no place."""
        scores = self._scores(visit, self._by_popularity)
        order = np.argsort(-scores, kind="stable")
        ranking = self._by_popularity[order]
        ranking = ranking[(scores[order] != 0) | (self._clicks[ranking] > 0)]
        places = np.full(self._items.size, np.inf)
        places[ranking] = np.arange(1, len(ranking) + 1)
        return places[self._items.rows(items)]


class Popularity(Baseline):
    """Ranks by clicks. Scores by them too, or by the item's click rate where the past has impressions."""

    def __init__(self, holdout: Holdout) -> None:
        super().__init__(holdout)
        log, shown = holdout.log, holdout.log.shown & ~holdout.held
        self.gives_probabilities, self._rates = bool(shown.any()), self._clicks
        if self.gives_probabilities:
            clicks, counts = (
                np.bincount(log.item[rows], minlength=self._items.size)
                for rows in (shown & log.clicked, shown)
            )
            self._rates = _smoothed(clicks, counts, clicks.sum() / counts.sum())

    def score(self, visit: Visit, candidates: Sequence[str]) -> np.ndarray:
        return self._rates[self._items.rows(candidates)]

    def _scores(self, visit: Visit, rows: np.ndarray) -> np.ndarray:
        return self._clicks[rows]


class RecentClicks(Baseline):
    """Live. Ranks by an item's share of recent clicks. Scores by that too, or by its recent click rate."""

    def __init__(self, holdout: Holdout) -> None:
        super().__init__(holdout)
        self.gives_probabilities = holdout.on_impressions
        self._timeline = Timeline(holdout.log, holdout.log.is_click)
        self._keys, self._overall = keys_of(item_ids(holdout.log).tolist()), keys_of([counters.OVERALL])
        self._half_lives = np.array(list(counters.HALF_LIVES.values()))

    def score(self, visit: Visit, candidates: Sequence[str]) -> np.ndarray:
        if not self.gives_probabilities:
            return super().score(visit, candidates)
        keys = keys_of([*candidates, counters.OVERALL])
        shown, clicked = self._sums(visit, keys, counters.SHOWN, counters.CLICKED)
        rates = (clicked[-1, -1] + 0.5) / (shown[-1, -1] + 1)
        for span in reversed(range(counters.SPANS)):  # each half-life starts from the next longer one's rate
            rates = _smoothed(clicked[:-1, span], shown[:-1, span], rates)
        return rates.clip(max=1)  # a click fades from its own time, which may be later than its impression's

    def _scores(self, visit: Visit, rows: np.ndarray) -> np.ndarray:
        [events] = self._sums(visit, np.r_[self._keys[rows], self._overall], counters.EVENTS)
        return events[:-1] @ (1 / (events[-1] + len(self._keys))) * (rows >= RESERVED)

    def _sums(self, visit: Visit, keys: np.ndarray, *fields: int) -> list[np.ndarray]:
        """Each [keys, half-lives]"""
        records = self._timeline.counters(visit.timestamp).take(keys)
        kept = np.exp2((records[:, counters.NEWEST, None] - visit.timestamp) / self._half_lives)
        return [records[:, first : first + counters.SPANS] * kept for first in fields]


class BuyAgain(Baseline):
    """The user's own clicks on the item, fading with age, and a little popularity for ties."""

    def __init__(self, holdout: Holdout) -> None:
        super().__init__(holdout)
        self._own = UserRows(holdout.log, holdout.log.is_click)
        self._ties = TIE_WEIGHT * self._clicks / max(self._clicks.max(), 1)
        self._sums = np.zeros(self._items.size)  # kept between calls, so that a page costs only its length

    def _scores(self, visit: Visit, rows: np.ndarray) -> np.ndarray:
        own = self._own.before(visit, LONGEST_HISTORY)
        items, ages = self._log.item[own], visit.timestamp - self._log.timestamp[own]
        np.add.at(self._sums, items, np.exp2(-ages / REPEAT_HALF_LIFE))
        scores = self._sums[rows] + self._ties[rows]
        self._sums[items] = 0
        return scores


class Collaborative(Baseline):
    def __init__(self, holdout: Holdout) -> None:
        super().__init__(holdout)
        log, rows = holdout.log, holdout.log.in_history & ~holdout.held
        self._events, self._users = UserRows(log, log.in_history), log.users.vocabulary
        cells = np.ones(rows.sum(), bool), (log.item[rows], log.user[rows])
        #: [item rows, user rows] 1 where the user has an event on the item
        self._fans = sparse.csr_array(cells, (self._items.size, self._users.size)).astype(np.float32)

    def _own_items(self, visit: Visit, most: int) -> np.ndarray:
        return np.unique(self._log.item[self._events.before(visit, most)])


class Ease(Collaborative):
    """Steck 2019: a ridge regression of each item on all others. Only the most popular items take part."""

    def __init__(self, holdout: Holdout) -> None:
        super().__init__(holdout)
        chosen = self._by_popularity[:EASE_ITEMS]
        count, fans = len(chosen), self._fans[chosen]
        gram = (fans @ fans.T).toarray()
        gram[np.diag_indices(count)] += RIDGE
        inverse = linalg.inv(gram, overwrite_a=True)
        self._weights = np.pad(inverse / -inverse.diagonal(), (0, 1))  # the last place is for all the others
        np.fill_diagonal(self._weights, 0)
        self._place = np.full(self._items.size, count)
        self._place[chosen] = np.arange(count)

    def _scores(self, visit: Visit, rows: np.ndarray) -> np.ndarray:
        own, places = self._place[self._own_items(visit, LONGEST_HISTORY)], self._place[rows]
        if len(rows) < len(self._weights) // 4:
            return self._weights[own[:, None], places].sum(0)
        return self._weights[own].sum(0)[places]


class Neighbourhood(Collaborative):
    """Other users vote for their items. No similarity is stored, so memory follows the log's size alone."""

    def __init__(self, holdout: Holdout) -> None:
        super().__init__(holdout)
        self._item_norms, self._user_norms = (np.sqrt(self._fans.sum(axis).clip(1)) for axis in (1, 0))
        self._item_scale = np.ones_like(self._item_norms)

    @abstractmethod
    def _votes(self, visit: Visit) -> np.ndarray:
        """[user rows]"""

    def score(self, visit: Visit, candidates: Sequence[str]) -> np.ndarray:
        votes, rows = self._votes(visit), self._items.rows(candidates)
        return np.array([votes[self._fans_of(row)].sum() for row in rows]) * self._item_scale[rows]

    def _scores(self, visit: Visit, rows: np.ndarray) -> np.ndarray:
        return (self._fans @ self._votes(visit) * self._item_scale)[rows]

    def _overlap(self, visit: Visit) -> np.ndarray:
        """For every other user, the scales of the recent items that they share, summed. [user rows]"""
        overlap = np.zeros(self._users.size, np.float32)
        for row in self._own_items(visit, RECENT):
            overlap[self._fans_of(row)] += self._item_scale[row]
        overlap[self._users.row(visit.user_id)] = 0
        return overlap

    def _fans_of(self, row: int) -> np.ndarray:
        return self._fans.indices[self._fans.indptr[row] : self._fans.indptr[row + 1]]


class ItemBased(Neighbourhood):
    """The sum of an item's cosines with the user's recent items."""

    def __init__(self, holdout: Holdout) -> None:
        super().__init__(holdout)
        self._item_scale = 1 / self._item_norms

    def _votes(self, visit: Visit) -> np.ndarray:
        return self._overlap(visit)


class UserBased(Neighbourhood):
    """The users nearest by cosine to the recent items vote, each with that cosine."""

    def _votes(self, visit: Visit) -> np.ndarray:
        votes = self._overlap(visit) / self._user_norms
        voters = votes[votes > 0]
        if len(voters) > NEIGHBOURS:
            votes *= votes >= np.partition(voters, -NEIGHBOURS)[-NEIGHBOURS]
        return votes


def _smoothed(clicks: np.ndarray, shown: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
    return (clicks + PRIOR_IMPRESSIONS * prior) / (shown + PRIOR_IMPRESSIONS)


#: The papers' own, which the study compares with
CLASSIC: dict[str, Callable[[Holdout], Baseline]] = {
    "popularity": Popularity,
    "item-based CF": ItemBased,
    "user-based CF": UserBased,
}
BASELINES = {"recent click rate": RecentClicks, "buy-again": BuyAgain, "EASE": Ease, **CLASSIC}
