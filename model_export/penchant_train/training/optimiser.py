"""AdamW for the network, and its equivalent for embedding tables that touches only a batch's rows."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.adamw import adamw

from penchant_train.models.embedding import EntityEmbedding, FeatureEmbedding
from penchant_train.models.recipe import Recipe

SQUARE_DECAY = 0.999
WARM_UP = 0.1  # of training


class Rates(NamedTuple):
    """At their peak."""

    network: float
    ids: float
    features: float
    decay: float

    @classmethod
    def of(cls, recipe: Recipe) -> "Rates":
        features = recipe.embedding_rate * recipe.feature_pace
        return cls(recipe.learning_rate, recipe.embedding_rate, features, recipe.weight_decay)

    def times(self, pace: float) -> "Rates":
        return Rates(self.network * pace, self.ids * pace, self.features * pace, self.decay)


class RowOptimiser:
    """Adam moves a row for many steps after its gradient, by momentum. This moves it that far at once,
    and catches up on the decay of the steps that it sat out. It keeps two numbers a row, not two rows."""

    def __init__(self, tables: Iterable[torch.Tensor], weight_decay: float) -> None:
        self._tables, self._weight_decay = list(tables), weight_decay
        # For each row: its mean squared gradient, and the step of its last update.
        self.state = [table.new_zeros(len(table), 2) for table in self._tables]

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        for table, state in zip(self._tables, self.state, strict=True):
            if table.grad is None:
                continue
            sparse, table.grad = table.grad.coalesce(), None
            rows, gradient = sparse.indices()[0], sparse.values()
            square, last = state.index_select(0, rows).split(1, 1)
            idle = number - last
            square = square * SQUARE_DECAY**idle + (1 - SQUARE_DECAY) * gradient.square().mean(
                1, keepdim=True
            )
            spread = (square / (1 - SQUARE_DECAY**number)).sqrt() + 1e-10
            kept = torch.exp(-rate * self._weight_decay * idle)
            table.index_copy_(
                0, rows, table.index_select(0, rows).mul_(kept).addcmul_(gradient, -rate / spread)
            )
            state.index_copy_(0, rows, torch.cat([square, torch.full_like(last, number)], 1))


class DenseOptimiser:
    """AdamW by its function. Its class would import torch's compiler, which takes over a second."""

    def __init__(self, weights: list[nn.Parameter], weight_decay: float) -> None:
        self._weights, self._weight_decay = weights, weight_decay
        # For each weight: its mean gradient, its mean squared gradient, and its steps.
        self.state = [
            (torch.zeros_like(each), torch.zeros_like(each), each.new_zeros(())) for each in weights
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        pairs = zip(self._weights, self.state, strict=True)
        used = [(weight, weight.grad, *state) for weight, state in pairs if weight.grad is not None]
        weights, gradients, means, squares, steps = map(list, zip(*used, strict=True))
        settings: dict[str, Any] = {
            "beta1": 0.9,
            "beta2": SQUARE_DECAY,
            "eps": 1e-8,
            "amsgrad": False,
            "maximize": False,
        }
        settings |= {"lr": rate, "weight_decay": self._weight_decay, "fused": True}
        adamw(weights, gradients, means, squares, [], steps, **settings)
        for weight in weights:
            weight.grad = None


class Optimiser:
    """Both, under one schedule: a short warm-up, and then a cosine down to zero."""

    def __init__(self, model: nn.Module, rates: Rates) -> None:
        self._ids = RowOptimiser(_tables(model, EntityEmbedding), rates.decay)
        self._features = RowOptimiser(_tables(model, FeatureEmbedding), rates.decay)
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        self._dense = DenseOptimiser(weights, rates.decay)
        self._rates, self._steps = rates, 0

    def step(self, progress: float) -> None:
        """progress: the share of training that is done, above 0 and below 1."""
        cooled = max(0.0, progress - WARM_UP) / (1 - WARM_UP)
        share = min(progress / WARM_UP, (1 + math.cos(math.pi * cooled)) / 2)
        self._steps += 1
        self._ids.step(self._steps, share * self._rates.ids)
        self._features.step(self._steps, share * self._rates.features)
        self._dense.step(share * self._rates.network)

    def state_dict(self) -> dict[str, Any]:
        return {
            "tensors": [*self._ids.state, *self._features.state, *chain(*self._dense.state)],
            "steps": self._steps,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for state, earlier in zip(self.state_dict()["tensors"], saved["tensors"], strict=True):
            state.copy_(earlier)
        self._steps = saved["steps"]


def _tables(model: nn.Module, owner: type[nn.Module]) -> list[torch.Tensor]:
    parts = (part for module in model.modules() if isinstance(module, owner) for part in module.children())
    return [part.weight for part in parts if isinstance(part, nn.Embedding) and part.weight.numel()]
