"""The bodies of requests."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from penchant.http.values import (
    Attribute,
    Behavior,
    Conditions,
    Context,
    FeatureValues,
    History,
    Id,
    Ids,
    Timestamp,
)
from penchant.records.faults import describe_faults
from penchant.records.history import MOST_ATTRIBUTES
from penchant.scoring.rules import MOST_OF_A_KIND, STRICT, Outcome, Rules, at_most
from penchant.serving.refusals import Refusal, check_count
from penchant.serving.request import ScoringRequest
from penchant.serving.settings import Settings

MOST_FAULTS_READ = 1000

Label = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00]*$")]


Chances = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = STRICT


class InTest(Body):
    test: Label | None = None
    """The A/B test that the page is in, with its `arm`. For a caller who divides users itself."""
    arm: Label | None = None

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.test is None) != (self.arm is None):
            raise ValueError("test and arm go together. Give both, or neither")
        return self


def _counted(values: Any, info: ValidationInfo) -> Any:
    """Too much is refused before it is validated, which would hold up the event loop."""
    if info.context and type(values) is list:
        check_count(str(info.field_name), len(values), info.context.max_events, "--max-events")
        for position, value in enumerate(values):
            if type(value) is dict and len(value) > MOST_ATTRIBUTES + 2:
                message = f"{info.field_name}[{position}]: there may be {MOST_ATTRIBUTES} attributes at most"
                raise Refusal("too_large", message)
    return values


class ScoringBody(Body):
    """What scoring and ranking have in common."""

    user_id: Id
    model: str | None = None
    """Without it the server chooses, by its A/B split or its default."""
    split_key: Id | None = None
    """Decides the A/B arm in place of the user id, so that a login changes nothing."""
    history: History | None = None
    """Used instead of the store, oldest first: item ids, or objects as in a user's stored history."""
    timestamp: Timestamp = None
    """The moment for which ages and counters are worked out. The default is now."""
    context: Context | None = None
    features: FeatureValues | None = None
    """By name, a value for each candidate, such as a search score or a bid. One that is left out is blank."""
    explain: bool = False
    """Add what moved each score, the history used, the attention over it, and the live signals."""

    def for_serving(self) -> ScoringRequest:
        return ScoringRequest.of(vars(self) | {"past": self.history, "history": None})


# The examples name the demo's shoppers and items, so that they can be tried on its /docs.


class ScoreRequest(ScoringBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"user_id": "shopper-01", "candidates": ["everyday-fountain-pen", "classic-tent"]}]
        }
    )

    candidates: Ids


class PageBody(InTest, Rules, ScoringBody):
    """What a ranking and a list of similar items have in common."""

    k: int = Field(10, ge=1)
    exclude: Ids | None = None
    exclude_seen: bool | None = None
    """Leave out the items of all the user's events. The default is true for a ranking of the catalogue."""
    filter: Conditions | None = None
    """By attribute: a value, a list of which any may match, a range, or {"not": ...}. All must match."""
    record: bool = False
    """Store the reply as an impression. It needs a full key."""
    first_position: int = Field(0, ge=0, le=10**9)
    """With `record`, the position of the first item, as on a later page."""


class RankRequest(PageBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"user_id": "shopper-01", "k": 10}]})

    candidates: Ids | None = None
    """Without them, the whole catalogue."""


class SimilarRequest(PageBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"item_ids": ["classic-tent"], "k": 10}]})

    similar_to: Ids = Field(alias="item_ids")
    """One item, or a basket."""
    user_id: Id | None = None
    """With it, the list leans to this user's taste, and the scores are theirs."""

    def for_serving(self) -> ScoringRequest:
        if not self.similar_to:
            raise Refusal("invalid", "item_ids: name at least one item")
        request = super().for_serving()
        if self.user_id is None:
            for name in ("record", "explain", "exclude_seen", "history", "test"):
                if getattr(self, name):
                    raise Refusal("invalid", f"{name}: this is about a user, so send `user_id` too")
            request.past = (), None
        return request


class PostedEvent(Body):
    user_id: Id
    item_id: Id
    timestamp: Timestamp = None
    """ISO 8601, or epoch seconds or milliseconds. The default is now; send one to make retries safe."""
    behavior: Behavior = ""
    request_id: Label | None = None
    """Of the page that it came from. Then no clock decides which showing it belongs to."""
    value: float | None = Field(None, ge=-1e15, le=1e15, allow_inf_nan=False)
    """Such as an order line's revenue."""


class EventsRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"events": [{"user_id": "shopper-01", "item_id": "classic-tent"}]}]}
    )

    events: Annotated[list[PostedEvent], Field(fail_fast=True), BeforeValidator(_counted)]


class PostedImpression(InTest):
    """What one user was shown on one page. Pass on what the reply that chose the items had of its fields."""

    user_id: Id
    items: Ids
    """In their order on the page."""
    positions: list[Annotated[int, Field(ge=0, lt=2**31)]] | None = Field(None, fail_fast=True)
    """One for each item. The default is 0, 1, 2 and so on."""
    timestamp: Timestamp = None
    """As in an event. The same user, timestamp and item count once."""
    context: Context | None = None
    request_id: Label | None = None
    model: Label | None = None
    version: int | None = Field(None, ge=0, lt=2**53)
    scores: Chances | None = None
    """One for each item."""
    goals: Annotated[dict[Outcome, Chances], at_most(MOST_OF_A_KIND)] | None = None
    features: FeatureValues | None = None
    """By name, a value for each item. Any name is kept, for the next model to learn from."""


def _counted_items(pages: Any, info: ValidationInfo) -> Any:
    if info.context and type(pages) is list:
        lists = [page.get("items") for page in pages if type(page) is dict]
        shown = sum(len(items) for items in lists if type(items) is list)
        check_count("impressions", max(shown, len(pages)), info.context.max_events, "--max-events")
    return pages


class ImpressionsRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"impressions": [{"user_id": "shopper-01", "items": ["classic-tent", "vintage-easel"]}]}
            ]
        }
    )

    impressions: Annotated[list[PostedImpression], Field(fail_fast=True), BeforeValidator(_counted_items)]


class MergeRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"from": "session-7"}]})

    source: Id = Field(alias="from")
    """The id that the user had before they logged in."""


class ItemChange(Body):
    """Every further field is an attribute. Those left out keep their values."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Attribute]

    item_id: Id
    available: bool | None = None


class ItemsRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"items": [{"item_id": "new-tent", "category": "Camping"}]}]}
    )

    items: Annotated[list[ItemChange], Field(fail_fast=True), BeforeValidator(_counted)]


Parsed = TypeVar("Parsed", bound=BaseModel)


def parse(schema: type[Parsed], body: bytes, settings: Settings | None = None) -> Parsed:
    try:
        return schema.model_validate_json(body, context=settings)
    except ValidationError as error:
        raise _refusal_for(error) from None


def _refusal_for(error: ValidationError) -> Refusal:
    """Names the fields, and never echoes a value: it may be huge, private, or no valid text."""
    if error.error_count() > MOST_FAULTS_READ:
        return Refusal("invalid", f"the body has {error.error_count():,} wrong fields. /docs shows its form")
    faults = error.errors(include_url=False, include_input=False, include_context=False)
    if faults[0]["type"] == "json_invalid":
        return Refusal("malformed", f"the body cannot be read as JSON in UTF-8. {faults[0]['msg']}")
    return Refusal("invalid", describe_faults(faults))
