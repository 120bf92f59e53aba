"""The questions that every recommender is asked about a sample of the users, and the right answers."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from penchant.errors import UserError
from penchant.history import Attributes, Event
from penchant.vocabulary import RESERVED
from penchant_train.data.dataset import Dataset
from penchant_train.evaluation.holdout import Holdout

IMPRESSIONS = "impressions"
GIVEN = "given negatives"
BY_POPULARITY = "negatives drawn by popularity"
UNIFORM = "negatives drawn uniformly"

MOST_USERS = 25_000
MOST_SCORES = 40_000_000  # ranked users times items
FEWEST_RANKED = 200
DRAWS = 32  # tries for a negative that the user did not go on to pick
END_OF_TIME = np.iinfo(np.int64).max - 1


class Moment(NamedTuple):
    """What serving would have been told. The history is `clicks[:known]`."""

    user_id: str
    clicks: list[str]
    known: int
    context: Attributes

    def history(self, length: int) -> list[str]:
        return self.clicks[max(0, self.known - length) : self.known]


class Question(NamedTuple):
    moment: Moment
    item_id: str
    clicked: bool
    negatives: dict[str, str]  # by how they were chosen; none beside an impression


@dataclass
class Trial:
    """One user's."""

    start: Moment  # just before their first held-out event
    seen: list[str]  # their clicks in the past
    wanted: frozenset[str]  # the items of their held-out clicks, less those seen
    questions: list[Question] = field(default_factory=list)


@dataclass
class Trials:
    asked: list[Trial]
    ranked: list[Trial]  # those of `asked` for whom the whole catalogue is ranked
    population: int


def draw_trials(
    holdout: Holdout,
    users: int | None = None,
    ranked_users: int | None = None,
    seed: int = 0,
    most_scores: int = MOST_SCORES,
) -> Trials:
    past, future, random = holdout.past, holdout.future, np.random.default_rng(seed)
    if isinstance(future, Dataset):
        everyone = sorted(map(future.users.vocabulary.id_at, np.unique(future.user).tolist()))
    else:
        everyone = list(future)
    sample = [everyone[at] for at in random.permutation(len(everyone))[: users or MOST_USERS]]
    examiner = _Examiner(past, random)
    if isinstance(future, Dataset):
        asked = [examiner.from_events(user_id, future) for user_id in sample]
    else:
        asked = [examiner.from_pair(user_id, *future[user_id]) for user_id in sample]
    if not any(trial.questions for trial in asked):
        raise UserError("there is nothing to ask: no held-out event has another item to be set against")
    affordable = max(FEWEST_RANKED, most_scores // len(past.items.vocabulary.ids))
    ranked = islice((trial for trial in asked if trial.wanted), ranked_users or users or affordable)
    return Trials(asked, list(ranked), len(everyone))


class _Examiner:
    def __init__(self, past: Dataset, random: np.random.Generator) -> None:
        self._past, self._random = past, random
        clicks = np.bincount(past.history, minlength=past.items.vocabulary.size)
        self._cumulative = {BY_POPULARITY: clicks.cumsum(), UNIFORM: np.sign(clicks).cumsum()}

    def from_pair(self, user_id: str, positive: str, negative: str) -> Trial:
        seen = [event.item_id for event in _clicks(self._past, user_id)]
        start = Moment(user_id, seen, len(seen), {})
        negatives = {GIVEN: negative} | self._negatives([UNIFORM], END_OF_TIME, {positive})
        return Trial(
            start, seen, frozenset({positive} - set(seen)), [Question(start, positive, True, negatives)]
        )

    def from_events(self, user_id: str, future: Dataset) -> Trial:
        earlier, later = _clicks(self._past, user_id), _clicks(future, user_id)
        # Each log is in history order. An event that both hold counts once.
        events = sorted(earlier + _without(later, earlier))
        clicks, times = [event.item_id for event in events], np.array([event.timestamp for event in events])
        seen, picked = [event.item_id for event in earlier], {event.item_id for event in later}

        def moment(row: int) -> Moment:
            context = {name: column.values[column.codes[row]] for name, column in future.contexts.items()}
            return Moment(user_id, clicks, int(times.searchsorted(future.timestamp[row])), context)

        rows = _rows(future, user_id)
        trial = Trial(moment(rows[0]), seen, frozenset(picked - set(seen)))
        if future.has_impressions:
            item_at = future.items.vocabulary.id_at
            trial.questions = [
                Question(moment(row), item_at(future.item[row]), bool(future.clicked[row]), {})
                for row in rows
            ]
        elif negatives := self._negatives([BY_POPULARITY, UNIFORM], later[0].timestamp, picked):
            tied = [event.item_id for event in later if event.timestamp == later[0].timestamp]
            trial.questions = [Question(trial.start, tied[self._random.integers(len(tied))], True, negatives)]
        return trial

    def _negatives(self, ways: list[str], timestamp: int, picked: set[str]) -> dict[str, str]:
        """One for each way of drawing, among the items that had appeared by then. They are the first rows."""
        newest = RESERVED - 1 + self._past.first_seen[RESERVED:].searchsorted(timestamp, side="right")
        negatives = {}
        for way in ways:
            cumulative = self._cumulative[way]
            if cumulative[newest]:
                rows = cumulative.searchsorted(self._random.integers(cumulative[newest], size=DRAWS), "right")
                drawn = map(self._past.items.vocabulary.id_at, rows)
                if negative := next((item_id for item_id in drawn if item_id not in picked), None):
                    negatives[way] = negative
        return negatives


def _rows(log: Dataset, user_id: str) -> range:
    user = log.users.vocabulary.row(user_id)
    return range(*log.user.searchsorted(np.array([user, user + 1], log.user.dtype)))


def _clicks(log: Dataset, user_id: str) -> list[Event]:
    rows = _rows(log, user_id)
    columns = (
        column[rows.start : rows.stop].tolist() for column in (log.timestamp, log.item, log.in_history)
    )
    item_at = log.items.vocabulary.id_at
    return [
        Event(user_id, time, item_at(item)) for time, item, clicked in zip(*columns, strict=True) if clicked
    ]


def _without(events: list[Event], others: list[Event]) -> list[Event]:
    known = set(others)
    return [event for event in events if event not in known]
