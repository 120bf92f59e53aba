"""The bodies of replies."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from penchant.bundles.bundle import Labels


class Reply(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class ScoreContributions(Reply):
    """How far a score's log-odds fall when the model is asked again without one thing."""

    parts: dict[str, float]
    """By group of signals, by feature, and for the sequence model's reading of the history."""
    history: list[float]
    """For each item of the reply's `history`."""


class ScoreReply(Reply):
    request_id: str
    model: str
    version: int
    scores: list[float]
    goals: dict[str, list[float]] = {}
    """If the model has goals: for each, the chance that showing each item leads to it."""
    history_length: int
    """The number of events used."""
    unknown_items: list[str]
    test: str | None = None
    """Present, with `arm`, when the request is in an A/B test."""
    arm: str | None = None
    degraded: bool = False
    """Present when the store was down, so that no history was used."""
    history: list[str] = []
    """With `explain`: the items used, oldest first."""
    contributions: list[ScoreContributions] = []
    """With `explain`: one for each score."""
    attention: list[list[float]] | None = None
    """With `explain`: a row for each score, a column for each history item. Null if the model has none."""
    signals: list[dict[str, float]] = []
    """With `explain`, if the model reads live signals: those behind each score, less any that are missing."""


class RankReply(ScoreReply):
    items: list[str]
    """Best first."""
    values: list[float] = []
    """With a rule: each item's value, after weights and boosts. `scores` stay as they were."""
    explored: list[str] = []
    """With `explore`: the items that were drawn."""
    shortlist: int | None = None
    """Present when only this many of a large catalogue's items were scored in full."""
    unknown_context: list[str] = []
    """With `record`: the context's names that were stored, but that no model reads."""


class SimilarReply(RankReply):
    """Without a user, a score is above 0 where users took the items together, and from -1 to 0 where
    their vectors are near. The list is empty if the model knows none of `item_ids`."""


class Accepted(Reply):
    accepted: int


class ItemReply(Reply):
    """Every further field is an attribute."""

    model_config = ConfigDict(extra="allow")

    item_id: str
    available: bool


class ItemsReply(Accepted):
    still_deleted: list[str] = Field(default=[])
    """Items whose changes were dropped. Only `"available": true` brings back a deleted item."""


class Deleted(Reply):
    deleted: str


class Merged(Reply):
    merged: str
    into: str


class HistoryEvent(Reply):
    item_id: str
    timestamp: datetime
    behavior: str = ""


class HistoryReply(Reply):
    user_id: str
    events: list[HistoryEvent]
    """Oldest first."""


class ModelInfo(Reply):
    name: str
    version: int
    kind: str
    engine: str
    device: str
    precision: str
    default: bool
    traffic_share: float
    """Of the requests that name no model."""
    shadow: bool
    pinned: bool
    scores: Literal["click_rate", "rank_only"]
    labels: Labels
    history_length: int
    behaviors: list[str] | None
    context: list[str]
    features: list[str]
    outcomes: list[str]
    """What `scores` are the chances of, and then the goals. These can be weighed."""
    items: int
    metrics: dict[str, float | None]


class ModelsReply(Reply):
    models: list[ModelInfo]


class Health(Reply):
    status: str
    store: Literal["up", "down"]


class ErrorReply(Reply):
    error: str
