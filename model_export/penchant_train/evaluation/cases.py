"""What every recommender is asked about a sample of the users, and the right answers."""

from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from penchant.errors import UserError
from penchant_train.evaluation.holdout import Holdout
from penchant_train.evaluation.replay import Visit, item_ids

IMPRESSIONS = "impressions"
GIVEN = "given negatives"
BY_POPULARITY = "negatives drawn by popularity"
UNIFORM = "negatives drawn uniformly"

MOST_USERS = 25_000
# Ranked users times items follows the log's length, within these bounds, so that the time does too.
SCORES_A_ROW, FEWEST_SCORES, MOST_SCORES = 50, 4_000_000, 40_000_000
FEWEST_RANKED = 200
BASKET = 2  # events to a timestamp, on average, from which a log is one of baskets
DRAWS = 32  # tries for a negative that the user did not go on to pick


@dataclass
class Case:
    """One user's."""

    visit: Visit  # of their first held-out click, if they have one
    seen: list[str]  # their events until then, oldest first
    wanted: list[str]  # the distinct items of their held-out clicks, or of their next basket, in order
    negatives: dict[str, str] = field(default_factory=dict)  # to set against `positive`, by how chosen
    positive: str = ""

    def __post_init__(self) -> None:
        seen = set(self.seen)
        self.new = [item_id for item_id in self.wanted if item_id not in seen]


@dataclass
class Cases:
    asked: list[Case]  # in order of time
    ranked: list[Case]  # those of `asked` for whom the whole catalogue is ranked, also in order
    population: int
    in_baskets: bool

    @property
    def wanting_new(self) -> list[Case]:
        return [case for case in self.ranked if case.new]


def draw_cases(
    holdout: Holdout,
    users: int | None = None,
    ranked_users: int | None = None,
    seed: int = 0,
    most_scores: int = MOST_SCORES,
) -> Cases:
    log, random = holdout.log, np.random.default_rng(seed)
    targets = holdout.held & (log.shown if holdout.on_impressions else log.clicked)
    everyone = sorted(map(log.users.vocabulary.id_at, np.unique(log.user[targets]).tolist()))
    maker = _CaseMaker(holdout, random)
    asked = [maker.case(everyone[at]) for at in random.permutation(len(everyone))[: users or MOST_USERS]]
    if not holdout.on_impressions and not any(case.negatives for case in asked):
        raise UserError("there is nothing to ask: no held-out event has another item to be set against")
    scores = min(max(SCORES_A_ROW * len(log.item), FEWEST_SCORES), most_scores)
    affordable = max(FEWEST_RANKED, scores // len(log.items.vocabulary.ids))
    ranked = islice(
        (case for case in asked if case.seen and case.wanted), ranked_users or users or affordable
    )
    in_order = (sorted(cases, key=lambda case: case.visit.timestamp) for cases in (asked, ranked))
    return Cases(next(in_order), next(in_order), len(everyone), maker.in_baskets)


class _CaseMaker:
    def __init__(self, holdout: Holdout, random: np.random.Generator) -> None:
        log = holdout.log
        self._holdout, self._random, self._ids = holdout, random, item_ids(log)
        self._starts = log.user.searchsorted(np.arange(log.users.vocabulary.size + 1))
        self.in_baskets = not holdout.on_impressions and log.basket_size() >= BASKET
        self._by_age = np.argsort(log.first_seen, kind="stable")
        self._births = log.first_seen[self._by_age]
        clicks = np.bincount(log.item[log.is_click & ~holdout.held], minlength=len(self._ids))[self._by_age]
        self._cumulative = {BY_POPULARITY: clicks.cumsum(), UNIFORM: np.sign(clicks).cumsum()}

    def case(self, user_id: str) -> Case:
        holdout, log = self._holdout, self._holdout.log
        user = log.users.vocabulary.row(user_id)
        rows = np.arange(self._starts[user], self._starts[user + 1])
        held = holdout.held[rows]
        clicks = rows[held & log.clicked[rows]]
        visit = Visit.of(log, clicks[0] if len(clicks) else rows[held][0])
        seen = rows[log.in_history[rows] & (~held | (log.timestamp[rows] < visit.timestamp))]
        basket = self._items(clicks[log.timestamp[clicks] == visit.timestamp])
        picked = self._items(clicks)
        case = Case(visit, self._items(seen), list(dict.fromkeys(basket if self.in_baskets else picked)))
        if not holdout.on_impressions:
            given = {GIVEN: holdout.negatives[user_id]} if holdout.negatives else {}
            ways = [UNIFORM] if given else [BY_POPULARITY, UNIFORM]
            case.negatives = given | self._negatives(ways, visit.timestamp, set(picked))
            case.positive = basket[self._random.integers(len(basket))]
        return case

    def _items(self, rows: np.ndarray) -> list[str]:
        return self._ids[self._holdout.log.item[rows]].tolist()

    def _negatives(self, ways: list[str], timestamp: int, picked: set[str]) -> dict[str, str]:
        """One for each way of drawing, among the items that had appeared by then."""
        newest, negatives = self._births.searchsorted(timestamp, side="right") - 1, {}
        for way in ways:
            cumulative = self._cumulative[way]
            if cumulative[newest]:
                at = cumulative.searchsorted(self._random.integers(cumulative[newest], size=DRAWS), "right")
                if negative := next((id_ for id_ in self._ids[self._by_age[at]] if id_ not in picked), None):
                    negatives[way] = negative
        return negatives
