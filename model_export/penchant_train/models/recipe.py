"""Every choice that shapes a model or its training, with the defaults of each kind."""

import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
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
from penchant_train.data.dataset import Dataset

Kind = Literal["dien", "rtcn", "din", "lr", "fm", "widedeep", "deepfm"]
SHALLOW_KINDS = ("lr", "fm", "widedeep", "deepfm")
FEW_NEIGHBOURS = 90  # of an item: for each of its events, the 20 or fewer before it in the history
STEPS, RTCN_STEPS = 3300, 5500  # of the optimiser, beyond which more epochs gain little

Share = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
Width = Annotated[int, Field(ge=1, le=4096)]


class Recipe(BaseModel):
    """docs/training.md says what each field does. `recipe_for_log` fits the defaults to a log."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: Kind = "dien"
    history_length: int = Field(20, ge=1, le=10_000)
    width: Width = 128
    state_width: Width = 32
    user_width: int = Field(0, ge=0, le=4096)
    user_ids: bool = True
    context_width: Width = 16
    attention: Literal["bilinear", "mlp"] = "bilinear"
    attention_layers: tuple[Width, ...] = Field((80, 40), min_length=1)
    evolution: Literal["augru", "scan", "agru", "aigru", "gru"] = "augru"
    head_layers: tuple[Width, ...] = Field((64, 32), min_length=1)
    products: bool = True

    seed: int = Field(0, ge=0, lt=2**32)
    epochs: PositiveInt = 10
    patience: PositiveInt = 4
    batch_size: PositiveInt = 512
    learning_rate: PositiveFloat = 3e-3
    embedding_rate: PositiveFloat = 6e-3
    feature_pace: PositiveFloat = 1.0
    weight_decay: Weight = 0.4
    dropout: Share = 0.8
    hidden_ids: Share = 0.02
    click_weight: Weight = 1.0
    click_negatives: PositiveInt = 7
    click_targets: PositiveInt = 1
    auxiliary_weight: Weight = 1.0
    auxiliary_loss: Literal["softmax", "inner_product"] = "softmax"
    auxiliary_negatives: PositiveInt = 1024
    auxiliary_rivals: PositiveFloat = 10
    backward_weight: Weight = 0.0
    horizon: PositiveInt = 1
    reach: Weight = 0.0
    repeats: bool = True
    popularity_prior: bool = True
    nonclicks_kept: float = Field(1.0, gt=0, le=1)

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


WITHOUT_AUXILIARY: dict[str, Any] = {"auxiliary_weight": 0, "click_targets": 64, "click_negatives": 3}
DEFAULTS: dict[str, dict[str, Any]] = {
    "rtcn": {
        "history_length": 61,
        "width": 64,
        "user_width": 32,
        "learning_rate": 1.5e-2,
        "embedding_rate": 2e-2,
        "click_weight": 0,
        "horizon": 5,
        "reach": 0.35,
        "auxiliary_negatives": 1400,
        "auxiliary_rivals": 256,
    },
    "din": {"attention": "mlp", "width": 64},
    "lr": {"width": 1, "learning_rate": 3e-2, "embedding_rate": 3e-2},
    "fm": {"width": 64},
    "widedeep": {"width": 64, "learning_rate": 1e-2, "embedding_rate": 1e-2},
    "deepfm": {"width": 64},
}


def recipe_for(kind: str, **choices: Any) -> Recipe:
    settings: dict[str, Any] = DEFAULTS.get(kind, {}) | choices | {"kind": kind}
    if kind in SHALLOW_KINDS:
        settings = dict.fromkeys(("user_width", "context_width"), settings["width"]) | settings
    if kind in ("lr", "widedeep") or settings.get("auxiliary_weight") == 0:
        settings = WITHOUT_AUXILIARY | settings  # the click loss must then learn from every event
    try:
        return Recipe(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise UserError(str(first["ctx"]["error"])) from None
        raise UserError(
            f"the setting {first['loc'][0]} cannot be {first['input']!r}: {first['msg']}"
        ) from None


def recipe_for_log(kind: str, dataset: Dataset, **choices: Any) -> Recipe:
    """The kind's defaults, fitted to the log's size and its labels."""
    events, items = len(dataset.item), np.count_nonzero(np.bincount(dataset.item))
    batch_size = min(max(events // 320, 128), 2048)
    steps = math.ceil(events / batch_size)
    # A network learns by heart the items that it sees beside few others, and the fewer, the more it does.
    neighbours = np.minimum(dataset.end - dataset.start, 20).sum() / items
    sparsity = float(FEW_NEIGHBOURS / max(neighbours, FEW_NEIGHBOURS)) ** 0.36
    sparse = sparsity > 0.5
    enough_steps = RTCN_STEPS if kind == "rtcn" and not sparse else STEPS
    fitted: dict[str, Any] = {
        "batch_size": batch_size,
        "epochs": min(max(enough_steps // steps, 2), 14),
        "dropout": round(0.8 * sparsity, 2),
        "weight_decay": round(0.75 * sparsity * min(1.0, 160 / steps), 4),
        "repeats": dataset.share_of_repeats() > 0.01,
    }
    if kind == "lr":  # one weight an id: there is nothing to drop
        fitted["dropout"] = 0
    if kind == "rtcn" and sparse:  # its usual rates, under this much decay, leave nothing learned for long
        fitted |= {"learning_rate": 3e-3, "embedding_rate": 1e-2, "dropout": min(fitted["dropout"], 0.6)}
    if dataset.kinds["user"]:
        if choices.get("user_width") == 0:
            raise UserError("--user-feature needs a user_width above 0")
        if kind in ("dien", "din"):  # which have no user vector otherwise
            fitted |= {"user_width": 16, "user_ids": False}
    if dataset.has_impressions:
        fitted |= {"click_weight": 1.0, "auxiliary_weight": 0.0, "epochs": min(fitted["epochs"], 4)}
        fitted["learning_rate"] = DEFAULTS.get(kind, {}).get("learning_rate", 1e-2)
        if kind != "lr":
            # An id's vector would soon fit its few labels' noise, and take up what its features should learn.
            fitted |= {"embedding_rate": 3e-3, "feature_pace": 5}
    recipe = recipe_for(kind, **fitted | choices)
    if sparse and recipe.auxiliary_weight and recipe.auxiliary_loss == "softmax":
        # Scarce events are worth a second reading. R-TCN has separate vectors for what is read and scored.
        fitted |= {
            "backward_weight": float(kind != "rtcn"),
            "auxiliary_negatives": 512,
            "auxiliary_rivals": 30,
        }
    if not dataset.has_impressions:  # validation can stall while the rate is high, and gain once it falls
        fitted["patience"] = max(recipe.patience, recipe.epochs * 2 // 3)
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
