"""The click loss, and the auxiliary losses that have a user's taste tell their items from sampled ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from penchant.bundles.steps import NOT_GIVEN, behavior_codes
from penchant_train.data.batches import MOST_READERS, Batch
from penchant_train.data.dataset import Dataset
from penchant_train.data.labels import labels_of
from penchant_train.data.negatives import Negatives
from penchant_train.models.attention import MASKED
from penchant_train.models.embedding import bags_of
from penchant_train.models.network import Values, fading_sum, select_readers
from penchant_train.models.scorer import Scorer

CLICKS_AROUND = 1000
PLAIN_HISTORIES = 0.15  # of the windows, whose steps are passed off as the bare ids that a caller may send


class Objective:
    def __init__(self, scorer: Scorer, dataset: Dataset, targets: np.ndarray) -> None:
        """targets: the places in the dataset that training may learn from."""
        self.scorer, self.dataset, self.recipe = scorer, dataset, scorer.recipe
        self.weights = {name: weight for name in TERMS if (weight := getattr(self.recipe, f"{name}_weight"))}
        clicks = targets[dataset.clicked[targets]]
        self.clicks_by_item = np.bincount(dataset.item[clicks], minlength=dataset.items.vocabulary.size)
        self.negatives = Negatives(dataset, self.clicks_by_item)
        self._contexts = bags_of(scorer.card.context_features, dataset.contexts)
        self.labels = labels_of(dataset)
        self._step_codes = None
        if (behaviors := scorer.card.step_behaviors) is not None:
            codes = behavior_codes(dataset.behavior.values, behaviors).astype(np.int16)
            self._step_codes = codes[dataset.behavior.codes[dataset.in_history]]
            self._step_codes += dataset.gap_codes if scorer.card.step_gaps else 0
        self._last_click = np.zeros(dataset.users.vocabulary.size, np.int32)
        np.maximum.at(self._last_click, dataset.user[clicks], dataset.click_place[clicks])

    def __call__(self, batch: Batch, random: np.random.Generator) -> dict[str, Tensor]:
        """Each loss that has a weight."""
        terms = {name: TERMS[name](self, batch, random) for name in self.weights}
        state, vectors = self.encode(batch, *(rows for term in terms.values() for rows in term.rows))
        each = iter(vectors)
        return {name: term.loss(state, *(next(each) for _ in term.rows)) for name, term in terms.items()}

    def encode(
        self, batch: Batch, *candidates: np.ndarray, plain: bool = False
    ) -> tuple[Values, list[Tensor]]:
        """plain: as if a caller had sent bare ids"""
        codes = None if self._step_codes is None else self._step_codes[batch.places]
        if codes is not None and plain:
            codes[:] = NOT_GIVEN
        elif codes is not None and self.scorer.training:
            codes[torch.rand(len(codes)).numpy() < PLAIN_HISTORIES] = NOT_GIVEN
        contexts = self._contexts, batch.targets
        return self.scorer.encode(batch.users, batch.history, codes, batch.length, contexts, *candidates)

    def logits(self, state: Values, readers: np.ndarray, candidates: Tensor) -> Tensor:
        """readers: [B, R] places among P; candidates: [B, R, K, D] -> [B, R, K]"""
        each = self.tensor(readers.repeat(candidates.shape[2], axis=1))
        logits = self.scorer.network.score(select_readers(state, each), candidates.flatten(1, 2))
        return logits.reshape(candidates.shape[:3])

    def following(
        self, targets: np.ndarray, horizon: int, reach: float, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """targets: [N] clicked -> items from its own on [N, horizon], and which of these are real.

        They are the very next ones, but after a long history some lie further off: such users stay longer.
        """
        place = self.dataset.click_place[targets][:, None]
        further = np.maximum(reach * (place - self.dataset.start[targets][:, None]) - horizon, 0)
        shares = (np.arange(horizon) + random.random((len(targets), horizon))) / horizon
        places = place + np.arange(horizon) + (further * shares**3).astype(int)
        last = self._last_click[self.dataset.user[targets]][:, None]
        return self.dataset.history[np.minimum(places, last)], places <= last

    def picked(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        """rows: [S] ascending -> [B, S], whether each window's user clicked each, in the clicks around it."""
        first = batch.targets[:, 0]
        start = np.maximum(self.dataset.start[first], self.dataset.place[first] - CLICKS_AROUND)
        stop = np.minimum(self._last_click[batch.users] + 1, self.dataset.place[first] + CLICKS_AROUND)
        places = start[:, None] + np.arange((stop - start).max())
        return _among(rows, self.dataset.history[np.minimum(places, stop[:, None] - 1)])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.scorer.prior.device)


class ClickTerm:
    """Every impression with its own label, or a few of each window's events against sampled negatives."""

    def __init__(self, objective: Objective, batch: Batch, random: np.random.Generator) -> None:
        self._objective = objective
        dataset, recipe = objective.dataset, objective.recipe
        self._readers = np.argsort(np.where(batch.live, random.random(batch.live.shape), 2), axis=1)
        if not objective.labels.are_rates:
            self._readers = self._readers[:, : recipe.click_targets]
        targets, live = (np.take_along_axis(array, self._readers, 1) for array in (batch.targets, batch.live))
        candidates, self._labels = objective.labels.candidates(
            targets, [objective.negatives], recipe.click_negatives, random
        )
        legal = (candidates[..., 1:] != candidates[..., :1]).all(2)  # or no other item existed yet
        self._counted = (live & legal)[..., None].repeat(candidates.shape[2], 2)
        self._observed = dataset.observed[targets, :1]
        self._positions = dataset.position[targets][..., None]
        self.rows = [candidates]

    def loss(self, state: Values, *vectors: Tensor) -> Tensor:
        tensor = self._objective.tensor
        logits = self._objective.logits(state, self._readers, *vectors) + self._objective.labels.shift
        if position := self._objective.scorer.position:
            logits = logits + position(tensor(self._positions))
        losses = outcome_losses(logits, tensor(self._labels), tensor(self._observed))
        return _mean(losses, tensor(self._counted))


class NextItemTerm:
    """A softmax over the next item and negatives that the batch shares. Or the DIEN paper's form:
    binary cross-entropy on the inner products with the next item and with one negative."""

    def __init__(self, objective: Objective, batch: Batch, random: np.random.Generator) -> None:
        self._objective = objective
        recipe, negatives = objective.recipe, objective.negatives
        counted = self._choose(batch.live & objective.dataset.clicked[batch.targets], batch)
        self._readers, targets = np.flatnonzero(counted), batch.targets[counted]
        positives, self._real = objective.following(targets, *self._ahead(), random)
        if recipe.auxiliary_loss == "inner_product":
            rows, legal = negatives.for_each(targets, 1, random)
            self._real &= legal[:, None]
        else:
            rows, shares = negatives.shared(recipe.auxiliary_negatives, random)
            legal = rows < negatives.existing(targets)[:, None]
            legal &= ~(
                _among(rows, positives)
                if recipe.repeats
                else objective.picked(batch, rows)[counted.nonzero()[0]]
            )
            weights = np.log(shares * recipe.auxiliary_rivals / shares.sum(), dtype=np.float32)
            self.offsets = torch.where(objective.tensor(legal), objective.tensor(weights), MASKED)
        self.rows = [positives, rows]

    def _choose(self, clicks: np.ndarray, batch: Batch) -> np.ndarray:
        """[B, P] -> [B, P], the clicks to predict. As an auxiliary, this needs a step to predict from."""
        return clicks & (batch.length > 0) if self._objective.recipe.click_weight else clicks

    def _ahead(self) -> tuple[int, float]:
        return self._objective.recipe.horizon, self._objective.recipe.reach

    def _tastes(self, state: Values, positives: Tensor) -> Tensor:
        """[N, D], one for each chosen click."""
        return state["taste"].flatten(0, 1).index_select(0, self._objective.tensor(self._readers))

    def loss(self, state: Values, *vectors: Tensor) -> Tensor:
        tensor, (positives, negatives) = self._objective.tensor, vectors
        taste = self._tastes(state, positives)
        matches = (positives * taste.unsqueeze(1)).sum(2)
        if self._objective.recipe.auxiliary_loss == "inner_product":
            losses = functional.softplus(-matches) + functional.softplus(
                (negatives * taste.unsqueeze(1)).sum(2)
            )
        else:
            wrong = torch.addmm(self.offsets, taste, negatives.T)
            losses = functional.softplus(LogSumExp.apply(wrong) - matches)
        return _mean(losses, tensor(self._real))


class EarlierItemTerm(NextItemTerm):
    """The same loss backwards in time: a window's later items must tell each earlier one. It trains the
    item vectors alone, so no network ever reads the future."""

    def __init__(self, objective: Objective, batch: Batch, random: np.random.Generator) -> None:
        super().__init__(objective, batch, random)
        has_later = self._clicks[:, ::-1].cumsum(1)[:, ::-1] > 1
        self._real &= has_later[self._clicks][:, None]

    def _choose(self, clicks: np.ndarray, batch: Batch) -> np.ndarray:
        self._clicks = clicks[:, :MOST_READERS]  # its memory grows with the square of this
        return clicks & (np.arange(clicks.shape[1]) < MOST_READERS)

    def _ahead(self) -> tuple[int, float]:
        return 1, 0  # any later item is in the taste itself

    def _tastes(self, state: Values, positives: Tensor) -> Tensor:
        clicks = self._objective.tensor(self._clicks)
        items = positives.new_zeros(*clicks.shape, positives.shape[2])
        items[clicks] = functional.dropout(positives[:, 0], self._objective.recipe.dropout)
        place = clicks.cumsum(1)
        gap = place.unsqueeze(1) - place.unsqueeze(2) - 1
        return fading_sum(items, torch.where(clicks.unsqueeze(1), gap, -1))[clicks]


TERMS: dict[str, type[ClickTerm | NextItemTerm]] = {
    "click": ClickTerm,
    "auxiliary": NextItemTerm,
    "backward": EarlierItemTerm,
}


class LogSumExp(torch.autograd.Function):
    """[N, S] -> [N, 1], in fewer passes over memory than torch's own."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> Tensor:
        shares = logits.softmax(1)
        context.save_for_backward(shares)
        return logits.amax(1, keepdim=True) - shares.amax(1, keepdim=True).log()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return context.saved_tensors[0].mul_(gradient)


def outcome_losses(logits: Tensor, labels: Tensor, observed: Tensor) -> Tensor:
    """Cross-entropy, where the log holds only the share `observed` of the outcomes that are predicted."""
    logits = observed.log() - torch.logaddexp(-logits, (1 - observed).log())
    return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")


def _among(rows: np.ndarray, items: np.ndarray) -> np.ndarray:
    """rows: [S] ascending; items: [N, K] -> [N, S], whether each row is one of the K items."""
    places = np.minimum(np.searchsorted(rows, items), len(rows) - 1)
    matched = rows[places] == items
    among = np.zeros((len(items), len(rows)), bool)
    among[matched.nonzero()[0], places[matched]] = True
    return among


def _mean(losses: Tensor, counted: Tensor) -> Tensor:
    return (losses * counted).sum() / counted.sum().clamp(min=1)
