"""Whatever can be put to the trials: a served model, and the classic methods that it must beat."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy import sparse

from penchant.model import Model
from penchant.query import Query
from penchant.vocabulary import RESERVED
from penchant_train.data.dataset import Dataset
from penchant_train.evaluation.trials import Moment, Trial

RECENT = 20  # events that a collaborative filter starts from
NEIGHBOURS = 200
PRIOR_IMPRESSIONS = 20  # an item's click rate starts as this many impressions at the overall rate


class Recommender(Protocol):
    gives_probabilities: bool

    def score(self, moment: Moment, candidates: Sequence[str]) -> np.ndarray:
        """[C], higher is better"""

    def places(self, trial: Trial) -> np.ndarray:
        """Where the wanted items stand in the list of all unseen ones, from 1 and ascending.

        An item that the recommender does not know has no place.
        """


class Served:
    """The queries of `/v1/score` and `/v1/rank`."""

    gives_probabilities = True

    def __init__(self, model: Model) -> None:
        self._model = model

    def score(self, moment: Moment, candidates: Sequence[str]) -> np.ndarray:
        history = moment.history(self._model.rule.length)
        return self._model.answer(Query(moment.user_id, candidates, history, moment.context)).scores

    def places(self, trial: Trial) -> np.ndarray:
        model, moment = self._model, trial.start
        history = moment.history(model.rule.length)
        query = Query(moment.user_id, None, history, moment.context, len(model.catalogue), trial.seen)
        return np.flatnonzero(list(map(trial.wanted.__contains__, model.answer(query).items))) + 1


class Baseline(ABC):
    gives_probabilities = False

    def __init__(self, past: Dataset) -> None:
        self._items = past.items.vocabulary
        self._clicks = np.bincount(past.history, minlength=self._items.size)
        self._by_popularity = RESERVED + np.argsort(-self._clicks[RESERVED:], kind="stable")

    @abstractmethod
    def score(self, moment: Moment, candidates: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def _score_all(self, moment: Moment) -> np.ndarray:
        """[item rows]"""

    def places(self, trial: Trial) -> np.ndarray:
        """The more popular comes first among equals."""
        unseen = self._by_popularity[~np.isin(self._by_popularity, self._items.rows(trial.seen))]
        ranking = unseen[np.argsort(-self._score_all(trial.start)[unseen], kind="stable")]
        return np.flatnonzero(np.isin(ranking, self._items.rows(list(trial.wanted)))) + 1


class Popularity(Baseline):
    """Ranks by clicks. Scores by them too, or by the item's click rate where the log has impressions."""

    def __init__(self, past: Dataset) -> None:
        super().__init__(past)
        self.gives_probabilities = past.has_impressions
        shown = np.bincount(past.item, minlength=self._items.size)
        rates = (self._clicks + PRIOR_IMPRESSIONS * past.clicked.mean()) / (shown + PRIOR_IMPRESSIONS)
        self._scores = rates if past.has_impressions else self._clicks

    def score(self, moment: Moment, candidates: Sequence[str]) -> np.ndarray:
        return self._scores[self._items.rows(candidates)]

    def _score_all(self, moment: Moment) -> np.ndarray:
        return self._clicks


class CollaborativeFilter(Baseline):
    """Other users vote for their items. No similarity is stored, so memory follows the log's size alone."""

    def __init__(self, past: Dataset) -> None:
        super().__init__(past)
        self._users = past.users.vocabulary
        marks = np.ones(len(past.history), bool), (past.history, past.user[past.in_history])
        #: [item rows, user rows] 1 where the user has clicked the item
        self._fans = sparse.csr_array(marks, (self._items.size, self._users.size)).astype(np.float32)
        self._item_norms, self._user_norms = (np.sqrt(self._fans.sum(axis).clip(1)) for axis in (1, 0))
        self._item_scale = np.ones_like(self._item_norms)

    @abstractmethod
    def _votes(self, moment: Moment) -> np.ndarray:
        """[user rows]"""

    def score(self, moment: Moment, candidates: Sequence[str]) -> np.ndarray:
        votes, rows = self._votes(moment), self._items.rows(candidates)
        return np.array([votes[self._fans_of(row)].sum() for row in rows]) * self._item_scale[rows]

    def _score_all(self, moment: Moment) -> np.ndarray:
        return self._fans @ self._votes(moment) * self._item_scale

    def _overlap(self, moment: Moment) -> np.ndarray:
        """For every other user, the scales of the recent items that they share, summed. [user rows]"""
        overlap = np.zeros(self._users.size, np.float32)
        for row in np.unique(self._items.rows(moment.history(RECENT))):
            overlap[self._fans_of(row)] += self._item_scale[row]
        overlap[self._users.row(moment.user_id)] = 0
        return overlap

    def _fans_of(self, row: int) -> np.ndarray:
        return self._fans.indices[self._fans.indptr[row] : self._fans.indptr[row + 1]]


class ItemBased(CollaborativeFilter):
    """The sum of an item's cosines with the user's recent items."""

    def __init__(self, past: Dataset) -> None:
        super().__init__(past)
        self._item_scale = 1 / self._item_norms

    def _votes(self, moment: Moment) -> np.ndarray:
        return self._overlap(moment)


class UserBased(CollaborativeFilter):
    """The users nearest by cosine to the recent items vote, each with that cosine."""

    def _votes(self, moment: Moment) -> np.ndarray:
        votes = self._overlap(moment) / self._user_norms
        voters = votes[votes > 0]
        if len(voters) > NEIGHBOURS:
            votes *= votes >= np.partition(voters, -NEIGHBOURS)[-NEIGHBOURS]
        return votes


BASELINES: dict[str, type[Popularity | ItemBased | UserBased]] = {
    "popularity": Popularity,
    "item-based CF": ItemBased,
    "user-based CF": UserBased,
}
