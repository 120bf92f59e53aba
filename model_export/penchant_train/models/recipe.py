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
from penchant_train.data.labels import labels_of
from penchant_train.models.kinds import KINDS, WITHOUT_AUXILIARY, ModelKind, kind_named

FEW_NEIGHBOURS = 90  # of an item: for each of its events, the 20 or fewer before it in the history
LARGE_CATALOGUE = 2_000, 100_000  # items: fewer need no wider vectors, and more would fill the memory
LONGEST_FITTED_HISTORY = 200
LARGE_LOG = 100_000  # impressions

Share = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
Width = Annotated[int, Field(ge=1, le=4096)]


class Recipe(BaseModel):
    """docs/training.md says what each field does. `recipe_for_log` fits the defaults to a log."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: str = "dien"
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
    signals: bool = False
    position_bias: bool = False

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
    allow_leak: bool = False
    allow_varying_context: bool = False
    nonclicks_kept: float = Field(1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _is_consistent(self) -> "Recipe":
        kind = kind_named(self.kind)
        if not (self.click_weight or (kind.scores_by_taste and self.auxiliary_weight)):
            raise ValueError("with a click_weight of 0, nothing would train the scores")
        if kind.equal_widths and not (
            self.context_width == self.width and self.user_width in (0, self.width)
        ):
            raise ValueError(
                f"the fields of {self.kind} are equally wide: set width, user_width and context_width alike"
            )
        return self


def recipe_for(kind: str, **choices: Any) -> Recipe:
    settings: dict[str, Any] = kind_named(kind).defaults | choices | {"kind": kind}
    if KINDS[kind].equal_widths:
        settings = dict.fromkeys(("user_width", "context_width"), settings["width"]) | settings
    if settings.get("auxiliary_weight") == 0:
        settings = WITHOUT_AUXILIARY | settings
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
    traits, usual = kind_named(kind), recipe_for(kind)
    events, items = int(dataset.is_target.sum()), np.count_nonzero(np.bincount(dataset.item))
    are_rates = labels_of(dataset).are_rates
    # Where events come in baskets, a history of the usual length would hold only a basket or two.
    baskets = 1 if are_rates else max(1, round(dataset.basket_size() / 2))
    history_length = min(usual.history_length * baskets, LONGEST_FITTED_HISTORY)
    longer = history_length / usual.history_length  # longer windows need larger batches, and fewer of them
    batch_size = min(max(events // 320, 128) * round(longer**0.5), 2048)
    steps = math.ceil(events / batch_size)
    # A network overfits the items that it sees beside few others, and the fewer, the more it does.
    neighbours = np.minimum(dataset.end - dataset.start, 20).sum() / items
    sparsity = float(FEW_NEIGHBOURS / max(neighbours, FEW_NEIGHBOURS)) ** 0.36
    sparse = sparsity > 0.5
    enough_steps = (ModelKind.steps if sparse else traits.steps) / longer**0.7
    fitted: dict[str, Any] = {
        "signals": True,
        "position_bias": dataset.has_positions,
        "history_length": history_length,
        "batch_size": batch_size,
        "epochs": min(max(int(enough_steps // steps), 2), 14),
        "dropout": min(round(0.8 * sparsity, 2), traits.most_dropout),
        "weight_decay": round(0.75 * sparsity * min(1.0, 160 / steps), 4),
        # With signals, those predict the repeats, and the sequence model is better spent on new items.
        "repeats": dataset.share_of_repeats() > 0.01 and not choices.get("signals", True),
    }
    if sparse:
        fitted |= traits.on_sparse_logs
    ranks_lists = not are_rates and choices.get("popularity_prior", True)
    if sparsity > 0.9 and ranks_lists and LARGE_CATALOGUE[0] <= items <= LARGE_CATALOGUE[1]:
        fitted |= traits.on_very_sparse_catalogues
    if dataset.kinds["user"]:
        if choices.get("user_width") == 0:
            raise UserError("--user-feature needs a user_width above 0")
        if not usual.user_width:
            fitted |= {"user_width": 16, "user_ids": False}
    if are_rates:
        fitted |= {"click_weight": 1.0, "auxiliary_weight": 0.0, "epochs": min(fitted["epochs"], 4)}
        fitted["learning_rate"] = traits.defaults.get("learning_rate", 1e-2)
        # An id's vector would soon fit its few labels' noise, and take up what its features should learn.
        fitted |= {"embedding_rate": 3e-3, "feature_pace": 5}
        if choices.get("signals", True) and not choices.get("auxiliary_weight") and events > LARGE_LOG:
            # The signals earn most of the AUC there, and fewer, larger steps get the rest.
            fitted |= {"width": min(usual.width, 64), "batch_size": 2048, "epochs": min(fitted["epochs"], 3)}
            fitted |= {"learning_rate": 2e-2, "embedding_rate": 8e-3, "patience": 1}
    fitted |= traits.never_fitted
    recipe = recipe_for(kind, **fitted | choices)
    if sparse and recipe.auxiliary_weight and recipe.auxiliary_loss == "softmax":
        # The backward loss gives item vectors more to learn from, if candidates share the history's.
        fitted |= {
            "backward_weight": float(traits.candidate_width is None),
            "auxiliary_negatives": 512,
            "auxiliary_rivals": 30,
        }
    if not are_rates:  # validation can stall while the rate is high, and gain once it falls
        fitted["patience"] = max(recipe.patience, recipe.epochs * 2 // 3)
    return recipe_for(kind, **fitted | choices)


def read_choices(path: Path | None, **flags: Any) -> dict[str, Any]:
    """The file's settings, and over them the flags that were given."""
    try:
        choices = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the recipe {path} as TOML: {error}") from error
    settings = [name for name in Recipe.model_fields if name != "kind"]
    if unknown := [name for name in choices if name not in settings]:
        raise UserError(f"{path}: there is no setting {unknown[0]!r}. There are: {', '.join(settings)}")
    return choices | {setting: value for setting, value in flags.items() if value is not None}
