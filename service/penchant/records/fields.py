"""The optional fields of a request, as `Model` and `Client` take them. They mean what they do over HTTP."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from penchant.records.history import Attributes
from penchant.records.timestamps import Time

Id = str | int


class ScoreFields(TypedDict, total=False):
    history: Iterable[Id | Mapping[str, Any]] | None  # oldest first
    timestamp: Time | None
    context: Attributes | None
    features: Mapping[str, Any] | None  # by name, a list or an array with a value for each candidate
    explain: bool


class PageFields(ScoreFields, total=False):
    exclude: Iterable[Id] | None
    exclude_seen: bool | None
    filter: Mapping[str, Any] | None
    weights: Mapping[str, float | str] | None
    boost: list[dict[str, Any]] | None
    pin: Mapping[Any, int] | None
    cap: Mapping[str, int] | None
    diversity: float | None
    explore: int | None


class RankFields(PageFields, total=False):
    candidates: Iterable[Id] | None
