"""The small network over the live signals, the features and the context. It also gives the goals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from penchant.bundles.bundle import Card
from penchant.signals.units import AT, COUNT
from penchant_train.data.entities import Entities
from penchant_train.models.embedding import Bags, EntityEmbedding, FeatureEmbedding, PositionBias, bags_of

WIDTHS = 64, 32
SEGMENTS = 10
# Their curves run on past the values seen, so that a better match than any in training still scores higher.
OPEN_ENDED = AT.audience_lift, AT.audience_clickers, AT.audience_recent
HIDDEN_IDS = 0.3
HIDDEN_VALUES = 0.02


class GoalHead(nn.Module):
    """A goal's logit follows the score's, so that its few events need teach only how it differs."""

    follows: Tensor  # [goals] its rise for each unit of the score's logit

    def __init__(self, goals: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(goals, WIDTHS[1])), nn.Parameter(torch.zeros(goals))
        self.register_buffer("follows", torch.zeros(goals))

    @torch.no_grad()
    def start_from(self, outcomes: np.ndarray, rates: np.ndarray) -> None:
        """outcomes: [N, 1 + goals] bool; rates: [1 + goals]"""
        clicked, reached = outcomes[:, :1], outcomes[:, 1:]
        # How much likelier a click is where the goal is reached: the slope, if goals depend only on clicks.
        self.follows[:] = torch.from_numpy((clicked & reached).sum(0) / reached.sum(0).clip(1) - rates[0])
        self.bias[:] = torch.from_numpy(rates[1:]).logit()

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """hidden: [..., WIDTHS[1]]; logits: [..., 1] -> [..., goals]"""
        # Detached, or the goals would bend the score toward themselves.
        return nn.functional.linear(hidden, self.weight, self.bias) + self.follows * logits.detach()


class SignalModel(nn.Module):
    """Each signal enters the first layer as a piecewise-linear curve, so its effect can have any shape."""

    grid: Tensor  # [COUNT, 2] where each curve starts, and its segments a unit; 0 for a signal never seen
    mean_code: Tensor  # [COUNT, 1 + SEGMENTS] subtracted, because uncentred inputs learn slowly

    def __init__(self, card: Card, items: Entities, users: Entities) -> None:
        super().__init__()
        width = WIDTHS[0]
        self.item, self.user = (
            EntityEmbedding(
                entities.vocabulary.size, features, bags_of(features, entities.attributes), width, HIDDEN_IDS
            )
            for entities, features in ((items, card.item_features), (users, card.user_features))
        )
        self.user.trained[:] = False  # no vector for a user's id: features and counters describe them
        self.context = FeatureEmbedding(card.context_features, width, HIDDEN_VALUES)
        self.position = PositionBias()
        self.first = nn.Linear(COUNT * (1 + SEGMENTS), width)
        self.hidden = nn.Linear(*WIDTHS)
        self.output = nn.Linear(WIDTHS[1], 1, bias=False)
        self.candidate = FeatureEmbedding(card.candidate_features, width, HIDDEN_VALUES)
        self.goals = GoalHead(len(card.goals)) if card.goals else None
        self.register_buffer("grid", torch.zeros(COUNT, 2))
        self.register_buffer("mean_code", torch.zeros(COUNT, 1 + SEGMENTS))

    def _load_from_state_dict(self, weights: dict[str, Any], prefix: str, *others: Any) -> None:
        """A checkpoint from before a group of signals was added has never seen them."""
        missing = COUNT - len(weights[f"{prefix}grid"])
        rows, columns = (0, 0, 0, missing), (0, missing * (1 + SEGMENTS))
        for name, padding in {"grid": rows, "mean_code": rows, "first.weight": columns}.items():
            weights[prefix + name] = nn.functional.pad(weights[prefix + name], padding)
        super()._load_from_state_dict(weights, prefix, *others)

    def fit_grid(self, signals: np.ndarray) -> None:
        """signals: [N, COUNT]"""
        for signal, values in enumerate(signals.T):
            if len(values := values[~np.isnan(values)]):
                low, high = np.quantile(values, [0.002, 0.998])
                if signal in OPEN_ENDED:
                    high += (high - low) / 2
                self.grid[signal] = torch.tensor([low, SEGMENTS / max(high - low, 0.1)])
        self.mean_code = _code(torch.from_numpy(signals), self.grid).mean(0)

    def forward(
        self,
        signals: Tensor,
        items: np.ndarray,
        users: np.ndarray,
        contexts: tuple[Sequence[Bags], np.ndarray],
        features: tuple[Sequence[Bags], np.ndarray],
    ) -> Tensor:
        """signals: [B, K, COUNT]; items: [B, K] and users: [B] rows -> [B, K, 1 + goals]

        contexts and the candidates' features: their bags, and places in those, [B] and [B * K]
        """
        seen = self.grid[:, 1].nonzero()[:, 0]
        code = _code(signals[..., seen], self.grid[seen]).sub_(self.mean_code[seen])
        weight = self.first.weight.unflatten(1, (COUNT, -1))[:, seen].flatten(1)
        profile = sum(self.context(*contexts), self.user(users)[0]) + self.first.bias
        first = code.flatten(2) @ weight.T + self.item(items)[0] + profile.unsqueeze(1)
        first = sum((part.view_as(first) for part in self.candidate(*features)), first)
        hidden = self.hidden(first.relu()).relu()
        logits = self.output(hidden)
        return torch.cat([logits, self.goals(hidden, logits)], 2) if self.goals else logits

    def bends(self) -> Tensor:
        """How far the curves are from straight lines."""
        return self.first.weight.unflatten(1, (COUNT, -1))[..., 1:].diff().square().sum()

    def made_up_signals(self, count: int, random: np.random.Generator) -> np.ndarray:
        """[count, COUNT], from all along each curve and a little beyond its ends"""
        start, per_unit = self.grid.numpy().T
        segments = random.uniform(-1, SEGMENTS + 1, (count, len(start)))
        segments[:, : AT.pair_shown] = segments[0, : AT.pair_shown]  # the user's are common to all
        return (start + segments / np.where(per_unit > 0, per_unit, 1)).round(3)

    @torch.no_grad()
    def kernel_weights(self) -> dict[str, np.ndarray]:
        """As `penchant.scoring.signal_network` reads them."""
        rises = self.first.weight.T.unflatten(0, (COUNT, -1)) * (self.grid[:, 1] > 0)[:, None, None]
        tensors = {
            "grid": self.grid,
            "curves": rises.cumsum(1),
            "bias": self.first.bias - (rises * self.mean_code.unsqueeze(2)).sum((0, 1)),
            "hidden": self.hidden.weight.T,
            "hidden_bias": self.hidden.bias,
            "output": self.output.weight[0],
        }
        if self.goals:
            weight = self.goals.weight + self.goals.follows[:, None] * self.output.weight
            tensors |= {"goals": weight, "goal_bias": self.goals.bias}
        return {name: tensor.detach().contiguous().numpy() for name, tensor in tensors.items()}


def _code(signals: Tensor, grid: Tensor) -> Tensor:
    """[..., S] -> [..., S, 1 + SEGMENTS]: 1 if it is there, then the share of each segment below it."""
    place = ((signals - grid[:, 0]) * grid[:, 1]).clamp(min=0).add(1).nan_to_num(0)
    return (place.unsqueeze(-1) - torch.arange(1 + SEGMENTS, device=place.device)).clamp_(0, 1)
