"""A whole model in torch, from ids to probabilities, and its checkpoint."""

import pickle
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
from torch import Tensor, nn

from penchant.bundles.bundle import Card
from penchant.bundles.features import spelling
from penchant.bundles.steps import steps_of
from penchant.catalogue.vocabulary import PADDING, Vocabulary
from penchant.errors import UserError
from penchant.records.history import Activity
from penchant.scoring.query import Query
from penchant.scoring.signal_reader import SignalReader
from penchant.scoring.similarity import Neighbours
from penchant.signals import CATEGORIES_OF_ITEM
from penchant.system.atomic import atomic_write
from penchant_train.data.entities import Column, Entities, TextModel
from penchant_train.data.learned import LearnedPages
from penchant_train.models.embedding import (
    Bags,
    EntityEmbedding,
    FeatureEmbedding,
    PositionBias,
    StepEmbedding,
    bags_of,
)
from penchant_train.models.kinds import kind_named
from penchant_train.models.network import Values
from penchant_train.models.recipe import Recipe
from penchant_train.models.signals import SignalModel

CHECKPOINT_FORMAT = 3


class Scorer(nn.Module):
    prior: Tensor  # [item rows], added to the logit

    def __init__(self, recipe: Recipe, card: Card, items: Entities, users: Entities) -> None:
        super().__init__()
        self.recipe, self.card, self.items, self.users = recipe, card, items, users
        self.epochs: list[dict[str, float]] = []  # what training measured
        self.neighbours: Neighbours | None = None
        self.learned: LearnedPages | None = None
        hidden = recipe.hidden_ids
        item_bags = bags_of(card.item_features, items.attributes)

        def item_embedding(width: int) -> EntityEmbedding:
            return EntityEmbedding(items.vocabulary.size, card.item_features, item_bags, width, hidden)

        self.history = item_embedding(recipe.width)
        kind = kind_named(recipe.kind)
        self.candidate = item_embedding(kind.candidate_width(recipe)) if kind.candidate_width else None
        user_bags = bags_of(card.user_features, users.attributes)
        self.user = EntityEmbedding(
            users.vocabulary.size, card.user_features, user_bags, recipe.user_width, hidden
        )
        self.context = FeatureEmbedding(card.context_features, recipe.context_width, hidden)
        self.profile_width = recipe.user_width + (recipe.context_width if self.context else 0)
        self.network = kind.build(recipe, self.profile_width)
        behaviors = card.step_behaviors
        self.steps = None if behaviors is None else StepEmbedding(len(behaviors), recipe.width)
        self.position = PositionBias() if recipe.position_bias else None
        self.signals = SignalModel(card, items, users) if card.signals else None
        self.register_buffer("prior", torch.zeros(items.vocabulary.size))

    def encode(
        self,
        users: np.ndarray,
        history: np.ndarray,
        step_codes: np.ndarray | None,
        length: np.ndarray,
        contexts: tuple[Sequence[Bags], np.ndarray],
        *candidates: np.ndarray,
    ) -> tuple[Values, list[Tensor]]:
        """The network's state, and a vector for each row in each set of `candidates`.

        users: [B] and history: [B, T], as rows; step_codes: [B, T];
        length: [B, P]; contexts: their bags, and places [B, P].
        """
        if self.candidate is None:
            steps, *vectors = self.history(history, *candidates)
        else:
            [steps], vectors = self.history(history), self.candidate(*candidates)
        if self.steps and step_codes is not None:
            steps = self.steps(steps, step_codes)
        profile = self.user(users)[0].unsqueeze(1).expand(*length.shape, -1)
        if self.training:
            steps, profile = (nn.functional.dropout(part, self.recipe.dropout) for part in (steps, profile))
        if self.context:
            bags, places = contexts
            context = torch.stack(self.context(bags, places.ravel())).sum(0)
            profile = torch.cat([profile, context.unflatten(0, length.shape)], 2)
        return self.network.encode(steps, torch.from_numpy(length).long().to(steps.device), profile), vectors

    @cached_property
    def categories(self) -> np.ndarray:
        """[item rows, CATEGORIES_OF_ITEM] for the signals"""
        for feature in self.card.item_features:
            if feature.name == "category":
                column = self.items.attributes[feature.name]
                rows = [feature.rows(value, CATEGORIES_OF_ITEM) for value in column.values]
                return np.array(rows, np.int32)[column.codes]
        return np.zeros((self.items.vocabulary.size, CATEGORIES_OF_ITEM), np.int32)

    @torch.no_grad()
    def trace(
        self,
        user_id: str,
        candidates: Sequence[str],
        history: Sequence[str],
        context: Mapping[str, Any] | None = None,
        activity: Activity | None = None,
        timestamp: int | None = None,
        signals: np.ndarray | None = None,
        candidate_features: Mapping[str, Sequence[str]] | None = None,
    ) -> Values:
        """Every value of the network for one request, and its `scores`, [1, C]. Items have no counters."""
        steps, codes = steps_of(history, activity, self.card)
        rows = self.items.vocabulary.rows(steps)
        features = self.card.context_features
        columns = {
            feature.name: Column.of([spelling((context or {}).get(feature.name))]) for feature in features
        }
        wanted = self.items.vocabulary.rows(candidates)
        users, contexts = self.users.vocabulary.rows([user_id]), bags_of(features, columns)
        state, [vectors] = self.eval().encode(
            users,
            rows[None] if len(rows) else np.array([[PADDING]]),
            codes[None] if len(rows) and codes is not None else None,
            np.array([[len(rows)]]),
            (contexts, np.zeros((1, 1), int)),
            wanted[None],
        )
        values = self.network.trace(state, vectors)
        sequence, prior = values["logits"].cpu().numpy(), self.prior[wanted].cpu().numpy()
        if self.signals:
            texts = self.items.text_vectors.__getitem__ if self.items.text else None
            read = SignalReader(self.card, self.items.vocabulary, self.categories.__getitem__, texts)
            query = Query(
                user_id, candidates, history, activity=activity, timestamp=timestamp, signals=signals
            )
            reading, places = read(query, candidates, wanted), np.zeros(1, int)
            of_candidates = self.card.candidate_features
            given = {
                one.name: Column.of((candidate_features or {}).get(one.name, [""] * len(wanted)))
                for one in of_candidates
            }
            inputs = (contexts, places), (bags_of(of_candidates, given), np.arange(len(wanted)))
            outputs = self.signals(torch.from_numpy(reading.signals[None]), wanted[None], users, *inputs)
            own = outputs.numpy()
            logits = self.card.blend(sequence, prior, own[..., 0], reading.is_repeat, reading.situations)
            values["goals"] = torch.from_numpy(self.card.blend.of_goals(own, logits)).sigmoid()
        else:
            logits = self.card.blend(sequence, prior)
        return values | {"scores": torch.from_numpy(logits).sigmoid()}

    def score(
        self,
        user_id: str,
        candidates: Sequence[str],
        history: Sequence[str],
        context: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """What `penchant.Model.score` must give."""
        return self.trace(user_id, candidates, history, context)["scores"][0].cpu().numpy()

    def save(self, path: Path) -> None:
        description = {
            "recipe": self.recipe.model_dump(),
            "card": self.card.model_dump(),
            "epochs": self.epochs,
            "items": {"ids": self.items.vocabulary.ids, "attributes": self.items.attributes},
            "users": {"ids": self.users.vocabulary.ids, "attributes": self.users.attributes},
        }
        text = orjson.dumps(description, option=orjson.OPT_SERIALIZE_NUMPY).decode()
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        content = {"penchant_checkpoint": CHECKPOINT_FORMAT, "description": text, "weights": weights}
        if self.items.text:
            files = self.items.text.files.items()
            content["text"] = {
                name: torch.frombuffer(bytearray(file), dtype=torch.uint8) for name, file in files
            }
        if self.learned:
            content["learned"] = [*self.learned[:2], torch.from_numpy(self.learned.marks)]
        save_tensors(content | {"neighbours": list(map(torch.from_numpy, self.neighbours or ()))}, path)

    @classmethod
    def load(cls, path: Path) -> "Scorer":
        saved = load_tensors(path)
        if "penchant_checkpoint" not in saved:
            raise UserError(f"{path} is not a Penchant checkpoint. For a plain DIEN, use `penchant import`")
        if saved["penchant_checkpoint"] > CHECKPOINT_FORMAT:
            raise UserError(f"{path} was written by a newer Penchant. Upgrade this one to read it")
        try:
            described = orjson.loads(saved["description"])
            recipe, card = Recipe(**described["recipe"]), Card(**described["card"])
            scorer = cls(recipe, card, _entities(**described["items"]), _entities(**described["users"]))
            scorer.load_state_dict(saved["weights"])
            scorer.epochs = described["epochs"]
            if card.text:
                files = {name: file.numpy().tobytes() for name, file in saved["text"].items()}
                scorer.items.text = TextModel(card.text, files)
            if "learned" in saved:
                until, ends, marks = saved["learned"]
                scorer.learned = LearnedPages(until, ends, marks.numpy())
            if saved.get("neighbours"):
                scorer.neighbours = Neighbours(*(part.numpy() for part in saved["neighbours"]))
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            raise UserError(f"the checkpoint {path} is damaged. Copy it again, or train anew") from error
        return scorer.eval()


def save_tensors(content: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_write(path) as draft:
            torch.save(content, draft)
    except RuntimeError as error:
        raise UserError(f"cannot write {path}. Free some space, or choose another --out") from error


def load_tensors(path: Path) -> dict[str, Any]:
    """A torch file of tensors and plain values. Code in it is refused, never run."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors, and code is never unpickled. "
            "Save it with torch.save(model.state_dict(), path)"
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, and a checkpoint is a dictionary")
    return content


def _entities(ids: list[str], attributes: dict[str, Any]) -> Entities:
    columns = {
        name: Column(saved["values"], np.array(saved["codes"], np.int32))
        for name, saved in attributes.items()
    }
    return Entities(Vocabulary(ids), columns)
