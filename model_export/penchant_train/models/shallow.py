"""The baselines that ignore order: LR, FM, Wide & Deep and DeepFM.

Their fields are the user, the context, the history's mean and the candidate, all of one width.
"""

import torch
from torch import Tensor, nn

from penchant_train.models.heads import InnerProductHead, Tower
from penchant_train.models.network import Network, Values, ages, mean
from penchant_train.models.recipe import Recipe


class DeepHead(InnerProductHead):
    """The linear and pairwise terms, plus a network over all the fields."""

    def __init__(self, width: int, layers: tuple[int, ...]) -> None:
        super().__init__()
        self.candidate = nn.Linear(width, layers[0], bias=False)
        self.tower = Tower(layers)

    def forward(self, candidates: Tensor, taste: Tensor, bias: Tensor, summary: Tensor) -> Tensor:  # type: ignore[override]
        """summary: [B, P, layers[0]], the other fields' share of the network's first layer."""
        return super().forward(candidates, taste, bias) + self.tower(self.candidate(candidates) + summary)


class LogisticRegression(Network):
    pairwise = has_tower = False

    def __init__(self, recipe: Recipe, profile_width: int) -> None:
        super().__init__()
        self.width = recipe.width
        # First-order weights: the candidate's own, and then those of the other fields as one number.
        self.linear = nn.Linear(profile_width + recipe.width, 1)
        self.candidate_weights = nn.Parameter(torch.full((recipe.width,), 1 / recipe.width))
        self.deep = nn.Linear(profile_width + recipe.width, recipe.head_layers[0]) if self.has_tower else None
        head = DeepHead(recipe.width, recipe.head_layers) if self.has_tower else InnerProductHead()
        self.stages = nn.ModuleDict({"head": head})

    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        known = torch.cat([profile, mean(history, ages(history, length))], 2)
        bias = self.linear(known)
        taste = self.candidate_weights + 0 * bias
        if self.pairwise:
            fields = known.reshape(*length.shape, -1, self.width)
            total = fields.sum(2)
            taste = taste + total
            bias = bias + (total.square() - fields.square().sum(2)).sum(2, keepdim=True) / 2
        return {"taste": taste, "bias": bias} | ({"summary": self.deep(known)} if self.deep else {})


class FactorizationMachine(LogisticRegression):
    pairwise = True


class WideAndDeep(LogisticRegression):
    has_tower = True


class DeepFm(LogisticRegression):
    pairwise = has_tower = True
