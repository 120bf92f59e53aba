"""What a model is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from penchant.catalogue.filters import Condition, conditions_of
from penchant.errors import UserError
from penchant.records.history import Activity, Attributes, HistoryRule
from penchant.records.item_values import Features, read_features

Past = tuple[Sequence[str], Activity | None]  # a user's events, oldest first, before a model has chosen


@dataclass(slots=True)
class Query:
    user_id: str = ""
    candidates: Sequence[str] | None = None  # None ranks the whole catalogue
    history: Sequence[str] = ()  # oldest first; the model keeps the newest T
    context: Attributes | None = None
    k: int | None = None  # set to rank: the best k that are available and not excluded, each once
    exclude: Sequence[str] = ()
    explain: bool = False
    activity: Activity | None = None
    timestamp: int | None = None  # the moment for ages and counters, in milliseconds; by default, now
    filter: Sequence[Condition] = ()  # in a ranking, only the items that meet all of these
    similar_to: Sequence[str] | None = None  # set to rank by what goes with these items, and not by the user
    most_work: int | None = None  # multiply-adds, for ranking the catalogue
    exclude_seen: bool | None = None  # by default, only in a ranking of the catalogue
    signals: np.ndarray | None = None  # a probe's, in place of those that would be measured
    features: Features = field(default_factory=dict)  # of the candidates

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """From a request's fields, whose ids are text already. One that is None keeps its default."""
        given = {name: value for name, value in fields.items() if value is not None}
        if "filter" in given:
            given["filter"] = conditions_of(given["filter"])
        if given.get("features"):
            if "candidates" not in given:
                raise UserError("features: these have a value for each candidate, so send `candidates` too")
            given["features"] = read_features(given["features"], len(given["candidates"]))
        return cls(**given)

    @property
    def excludes_seen(self) -> bool:
        return self.candidates is None if self.exclude_seen is None else self.exclude_seen

    def take_past(self, past: Past, rule: HistoryRule) -> None:
        self.history, self.activity = rule.select(*past)
        if self.excludes_seen:
            self.exclude = [*self.exclude, *past[0]]


@dataclass(slots=True)
class Answer:
    items: Sequence[str]  # the candidates as given, or the best first
    scores: np.ndarray  # [C] probabilities
    history: Sequence[str]  # the events used
    unknown_items: list[str] = field(default_factory=list)
    attention: np.ndarray | None = None  # [C, T]
    encode_seconds: float = 0.0
    score_seconds: float = 0.0
    signals: np.ndarray | None = None  # [C, len(signals.units.NAMES)], if asked to explain
    shortlist: int | None = None  # how many of the catalogue's items were scored in full, if not all
    goals: dict[str, np.ndarray] = field(default_factory=dict)  # [C] each, the chances of leading to it
