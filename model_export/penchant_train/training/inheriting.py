"""What `train --from` takes from the model that it names: its checkpoint, its features and its recipe."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from penchant.bundles.bundle import Bundle
from penchant.bundles.repository import open_version
from penchant.bundles.repository.layout import VERSION, address, checkpoint_of, folder_of, is_held
from penchant.bundles.repository.storage import storage_of
from penchant.errors import UserError
from penchant.records.names import behavior_name, column_name
from penchant_train.data.loading import Sources
from penchant_train.models.recipe import Recipe, recipe_for
from penchant_train.models.scorer import Scorer

MOST_EPOCHS_ON_IMPRESSIONS = 2
FIELDS = list(Recipe.model_fields)
SHAPE = [*FIELDS[: FIELDS.index("seed")], "popularity_prior"]  # the settings that the weights depend on


def load_start(path: Path) -> tuple[Path, Scorer]:
    """The folder and the checkpoint of `MODELS/name` as it serves, or of `MODELS/name/version`."""
    path = path.resolve() if path.name in ("", "..") else path
    bundle = open_version(path, Bundle)
    folder = folder_of(path) if VERSION.fullmatch(path.name) and path.name == bundle.path.name else path
    storage, checkpoint = storage_of(folder), checkpoint_of(folder, bundle.path.name)
    if not bundle.manifest.trained_on:
        raise UserError(
            f"--from: {address(path)} was not trained by Penchant, so it has no recipe to go on with"
        )
    if checkpoint.name not in storage.files(checkpoint.parent):
        raise UserError(f"--from needs {address(checkpoint)}, which is not there. Copy it, or train afresh")
    with tempfile.TemporaryDirectory() as scratch:
        scorer = Scorer.load(storage.fetch_file(checkpoint, Path(scratch)))
    if not is_held(bundle.path):  # a hold lasts until the model learns more, or is promoted
        scorer.card.verdict = None
    return folder, scorer


def inherited_sources(sources: Sources, old: Scorer) -> Sources:
    card = old.card
    behaviors, inherited = card.history.behaviors, {}
    if sources.behaviors and set(map(behavior_name, sources.behaviors)) != set(behaviors or ()):
        raise _cannot_change("--behaviors")
    if sources.target and behavior_name(sources.target) != card.target:
        raise _cannot_change("--target")
    if added := set(map(behavior_name, sources.goals)).difference(card.goals):
        raise _cannot_change(f"--goal {min(added)}")
    for flag, field, features in (
        ("--context", "context", card.context_features),
        ("--item-feature", "item_features", card.given_item_features),
        ("--user-feature", "user_features", card.user_features),
        ("--candidate-feature", "candidate_features", card.candidate_features),
    ):
        inherited[field] = [f"{feature.name}:{feature.kind}" for feature in features]
        known = {*map(column_name, inherited[field]), *(feature.name for feature in features)}
        if others := [text for text in getattr(sources, field) if column_name(text) not in known]:
            raise _cannot_change(f"{flag} {others[0]}")
    text = card.text.columns if card.text else ()
    if sources.text and tuple(map(column_name, sources.text)) != text:
        raise _cannot_change("--text")
    if sources.text_model not in (None, card.text and card.text.model):
        raise _cannot_change("--text-model")
    fields: dict[str, Any] = inherited | {"behaviors": behaviors, "target": card.target, "text": text}
    return replace(
        sources, goals=card.goals, card=card, check_behaviors=False, optional_attributes=True, **fields
    )


def inherited_recipe(old: Scorer, kind: str | None, choices: dict[str, Any]) -> Recipe:
    """Each generation has the next seed, so that it recalls other rows."""
    epochs = int(old.card.metrics.get("epoch", 1))
    if old.card.labels == "impressions":
        epochs = min(epochs, MOST_EPOCHS_ON_IMPRESSIONS)
    usual = {"seed": (old.recipe.seed + 1) % 2**32, "epochs": epochs}
    settings = old.recipe.model_dump(exclude={"kind"}) | usual | choices
    if kind not in (None, old.recipe.kind):
        raise _cannot_change(f"--model {kind}")
    recipe = recipe_for(old.recipe.kind, **settings)
    if changed := [name for name in SHAPE if getattr(recipe, name) != getattr(old.recipe, name)]:
        raise _cannot_change(f"the setting {changed[0]}")
    return recipe


def _cannot_change(what: str) -> UserError:
    return UserError(f"{what} differs from the model that --from goes on with. Leave it out, or train afresh")
