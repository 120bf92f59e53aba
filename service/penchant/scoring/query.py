"""What a model is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, NamedTuple, Self

import numpy as np

from penchant.catalogue.filters import Condition, conditions_of
from penchant.errors import UserError
from penchant.records.history import Activity, Attributes, HistoryRule
from penchant.records.item_values import Features, read_features
from penchant.scoring.rules import RULE_NAMES, Rules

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
    similar_to: Sequence[str] | None = None  # set to rank what goes with these items
    most_work: int | None = None  # multiply-adds, for ranking the catalogue
    exclude_seen: bool | None = None  # by default, only in a ranking of the catalogue
    signals: np.ndarray | None = None  # a probe's, in place of those that would be measured
    features: Features = field(default_factory=dict)  # of the candidates
    rules: Rules | None = None  # for arranging a ranking
    without: str = ""  # one of `contributions.parts_of`, to score as if it were unknown

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """From a request's fields, whose ids are text already. One that is None keeps its default."""
        given = {name: value for name, value in fields.items() if value is not None}
        if "k" not in given and ("filter" in given or "exclude" in given):
            raise UserError("k: `filter` and `exclude` are for a ranking, so give a k")
        if "filter" in given:
            given["filter"] = conditions_of(given["filter"])
        if given.get("features"):
            if "candidates" not in given:
                raise UserError("features: these have a value for each candidate, so send `candidates` too")
            given["features"] = read_features(given["features"], len(given["candidates"]))
        if rules := {name: given.pop(name) for name in RULE_NAMES.intersection(given)}:
            given["rules"] = Rules.of(rules, given.get("k"))
        return cls(**given)

    @property
    def pinned(self) -> Mapping[str, int]:
        return (self.rules and self.rules.pin) or {}

    @property
    def weight_names(self) -> set[str]:
        return set(self.rules.weight_names if self.rules else ())

    @property
    def is_scored(self) -> bool:
        """False for similar items without a user, whose scores are no probabilities."""
        return self.similar_to is None or bool(self.user_id)

    @property
    def excludes_seen(self) -> bool:
        is_catalogue = self.candidates is None and self.similar_to is None
        return is_catalogue if self.exclude_seen is None else self.exclude_seen

    def take_past(self, past: Past, rule: HistoryRule) -> None:
        self.history, self.activity = rule.select(*past)
        if self.excludes_seen and not (self.exclude or self.pinned):
            self.exclude = past[0]  # as it is, since a store's ids are slow to spell out
        elif self.excludes_seen:
            self.exclude = [*self.exclude, *filterfalse(self.pinned.__contains__, past[0])]


class Contributions(NamedTuple):
    """In log-odds."""

    parts: dict[str, np.ndarray]  # [C] for each group of signals, feature and other part of the model
    history: np.ndarray  # [C, T]

    def by_item(self) -> list[dict[str, Any]]:
        parts = np.round([*self.parts.values()], 4).T.tolist()
        return [
            {"parts": dict(zip(self.parts, own, strict=True)), "history": events}
            for own, events in zip(parts, self.history.round(4).tolist(), strict=True)
        ]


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
    contributions: Contributions | None = None  # likewise
    shortlist: int | None = None  # how many of the catalogue's items were scored in full, if not all
    goals: dict[str, np.ndarray] = field(default_factory=dict)  # [C] each, the chances of leading to it
    values: np.ndarray | None = None  # [C] by which the rules ordered the items, if there were any
    explored: Mapping[str, float] = field(default_factory=dict)  # the items drawn, each with its chance
