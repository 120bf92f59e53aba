"""Every choice that shapes a model or its training, with the defaults of each kind."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from penchant.errors import UserError
from penchant_train.dataset import Dataset

Kind = Literal["dien", "rtcn", "din", "lr", "fm", "widedeep", "deepfm"]
SHALLOW_KINDS = ("lr", "fm", "widedeep", "deepfm")
Share = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
Width = Annotated[int, Field(ge=1, le=4096)]


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: Kind = "dien"
    history_length: int = Field(20, ge=1, le=10_000)
    width: Width = 64  # D: an item's vector, and the extractor's state
    state_width: Width = 32  # H: the evolving interest, whose square is DIEN's cost per candidate
    user_width: int = Field(0, ge=0, le=4096)  # 0: the user is only their history
    context_width: Width = 16
    attention: Literal["bilinear", "mlp"] = "bilinear"
    attention_layers: tuple[Width, ...] = Field((80, 40), min_length=1)
    evolution: Literal["augru", "agru", "aigru", "gru"] = "augru"
    head_layers: tuple[Width, ...] = Field((64, 32), min_length=1)
    products: bool = True  # the head also sees the interest times the candidate
    vertical_sums: Width = 4

    seed: int = Field(0, ge=0, lt=2**32)
    epochs: PositiveInt = 6
    patience: PositiveInt = 3
    batch_size: PositiveInt = 1024  # targets
    learning_rate: PositiveFloat = 1e-2
    embedding_rate: PositiveFloat = 1.0  # times learning_rate
    weight_decay: Weight = 0.05
    dropout: Share = 0.3
    hidden_ids: Share = 0.02  # ids passed off as unknown, so that cold starts get a learned answer
    click_weight: Weight = 1.0
    click_negatives: PositiveInt = 3
    click_targets: PositiveInt = 4  # of a window; each runs the whole history once per candidate
    auxiliary_weight: Weight = 1.0
    auxiliary_loss: Literal["softmax", "inner_product"] = "softmax"
    auxiliary_negatives: PositiveInt = 512
    auxiliary_rivals: PositiveFloat = 1  # what they count for together: more sharpens the top of a list
    horizon: PositiveInt = 1  # how many of the following items count as next
    popularity_prior: bool = True
    nonclicks_kept: float = Field(1.0, gt=0, le=1)  # by whoever thinned the impression log

    @model_validator(mode="after")
    def _is_consistent(self) -> "Recipe":
        if not (self.click_weight or (self.kind == "rtcn" and self.auxiliary_weight)):
            raise ValueError("with a click_weight of 0, nothing would train the scores")
        if self.kind in SHALLOW_KINDS and not (
            self.context_width == self.width and self.user_width in (0, self.width)
        ):
            raise ValueError(
                f"the fields of {self.kind} are equally wide: set width, user_width and context_width alike"
            )
        return self


SHALLOW: dict[str, Any] = {"user_width": 64, "context_width": 64}
DEFAULTS: dict[str, dict[str, Any]] = {
    "rtcn": {
        "history_length": 61,
        "user_width": 32,
        "dropout": 0.2,
        "weight_decay": 0.1,
        "click_weight": 0,
        "horizon": 5,
        "auxiliary_negatives": 1024,
        "auxiliary_rivals": 1024,
    },
    "din": {"attention": "mlp"},
    "lr": {"width": 1, "user_width": 1, "context_width": 1, "auxiliary_weight": 0, "dropout": 0},
    "fm": SHALLOW,
    "widedeep": SHALLOW | {"auxiliary_weight": 0},
    "deepfm": SHALLOW,
}


def recipe_for(kind: str, **choices: Any) -> Recipe:
    try:
        return Recipe(**DEFAULTS.get(kind, {}) | choices | {"kind": kind})
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise UserError(str(first["ctx"]["error"])) from None
        raise UserError(
            f"the setting {first['loc'][0]} cannot be {first['input']!r}: {first['msg']}"
        ) from None


def recipe_for_log(kind: str, dataset: Dataset, **choices: Any) -> Recipe:
    """The kind's defaults, fitted to the log's size and its labels."""
    events = len(dataset.item)
    fitted: dict[str, Any] = {"batch_size": min(max(events // 150, 32), 1024)}
    if dataset.has_impressions:
        fitted |= {"click_weight": 1.0, "auxiliary_weight": 0.0}
    return recipe_for(kind, **fitted | choices)


def read_choices(path: Path) -> dict[str, Any]:
    try:
        choices = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the recipe {path} as TOML: {error}") from error
    settings = [name for name in Recipe.model_fields if name != "kind"]
    if unknown := [name for name in choices if name not in settings]:
        raise UserError(f"{path}: there is no setting {unknown[0]!r}. There are: {', '.join(settings)}")
    return choices
