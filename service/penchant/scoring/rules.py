"""What a request may ask of its page, beyond the highest scores. `arranging` carries it out."""

from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
)

from penchant.catalogue.filters import MOST_CHOICES, MOST_NAMES, Condition, conditions_of
from penchant.errors import UserError
from penchant.records.faults import describe_faults
from penchant.records.ids import check_id
from penchant.records.names import behavior_name, column_name

MOST_OF_A_KIND = 16  # weights, boosts or caps
MOST_PLACES = 100  # pinned, and drawn
LONGEST_PAGE = 1000
LONGEST_NAME = 256
LARGEST_WEIGHT = 1e15

STRICT = ConfigDict(extra="forbid", strict=True, cache_strings="keys", use_attribute_docstrings=True)


def at_most(most: int) -> BeforeValidator:
    """Pydantic's own limit on a mapping applies only after it has read every entry."""

    def check(values: Any) -> Any:
        if isinstance(values, list | dict) and len(values) > most:
            raise ValueError(f"there may be {most} at most")
        return values

    return BeforeValidator(check)


def _weight(value: Any) -> float | str:
    if isinstance(value, str) and 0 < len(value) <= LONGEST_NAME:
        return column_name(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and -LARGEST_WEIGHT <= value <= LARGEST_WEIGHT:
        return float(value)
    raise ValueError(
        f"expected a finite number up to {LARGEST_WEIGHT:g}, or an attribute's or feature's name"
    )


Name = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME), AfterValidator(column_name)]
Outcome = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME), AfterValidator(behavior_name)]
Weight = Annotated[Any, AfterValidator(_weight), WithJsonSchema({"type": ["number", "string"]})]
PinnedId = Annotated[str, BeforeValidator(check_id)]
Place = Annotated[int, Field(ge=0, lt=LONGEST_PAGE)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Boost(BaseModel):
    model_config = STRICT

    filter: Annotated[dict[str, Any], Field(min_length=1), at_most(MOST_NAMES)]
    by: float = Field(ge=0, le=1e6)
    """Adds (by - 1) times the size of its value to each item that matches."""


class Rules(BaseModel):
    """In the order in which they apply."""

    model_config = STRICT

    weights: Annotated[dict[Outcome, Weight], Field(min_length=1), at_most(MOST_OF_A_KIND)] | None = None
    """An item's value is the sum of each outcome's chance times its weight: a number, or the name of an
    attribute or a feature. The default is {"click": 1}."""
    boost: Annotated[list[Boost], at_most(MOST_OF_A_KIND)] | None = None
    pin: Annotated[dict[PinnedId, Place], at_most(MOST_PLACES)] | None = None
    """Puts each item at that place, counted from 0, unless it is filtered out or unavailable."""
    cap: Annotated[dict[Name, Count], at_most(MOST_OF_A_KIND)] | None = None
    """By attribute, how many items may share a value. Pinned items count, and are never removed."""
    diversity: float | None = Field(default=None, ge=0, le=1)
    """How much likeness to the items above counts against an item's value."""
    explore: int | None = Field(default=None, ge=0, le=MOST_PLACES)
    """Draws this many of the last places, favouring the items that have been shown least."""

    @classmethod
    def of(cls, fields: Mapping[str, Any], k: int | None) -> Self:
        try:
            rules = cls.model_validate(fields)
        except ValidationError as error:
            raise UserError(describe_faults(error.errors(include_input=False))) from None
        if k is None or k > LONGEST_PAGE:
            raise UserError(f"{min(fields)}: a rule needs a ranking, with a k of at most {LONGEST_PAGE:,}")
        if places := list((rules.pin or {}).values()):
            if len(set(places)) < len(places):
                raise UserError(f"pin: two items are pinned to the place {max(places, key=places.count)}")
            if max(places) >= k:
                raise UserError(f"pin: places count from 0, so with a k of {k} there is no {max(places)}")
        if (rules.explore or 0) > k:
            raise UserError(f"explore: with a k of {k}, there are not {rules.explore} places to draw")
        if sum(len(each.texts) for conditions, _ in rules.boosts for each in conditions) > MOST_CHOICES:
            raise UserError(f"boost: there may be {MOST_CHOICES:,} values at most, in all filters together")
        return rules

    @cached_property
    def boosts(self) -> list[tuple[list[Condition], float]]:
        return [
            (conditions_of(boost.filter, f"boost[{at}].filter"), boost.by)
            for at, boost in enumerate(self.boost or ())
        ]

    @property
    def weight_names(self) -> list[str]:
        return [weight for weight in (self.weights or {}).values() if isinstance(weight, str)]

    @property
    def attributes(self) -> list[str]:
        """The names that they may read from the catalogue."""
        boosted = (each.name for conditions, _ in self.boosts for each in conditions)
        return [*self.weight_names, *boosted, *(self.cap or ())]


RULE_NAMES = frozenset(Rules.model_fields)
