"""AdamW for the network, and its equivalent for embedding tables that touches only a batch's rows."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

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


class Optimiser:
    """Both, under one schedule: a short warm-up, and then a cosine down to zero."""

    def __init__(self, model: nn.Module, rates: Rates) -> None:
        self._ids = RowOptimiser(_tables(model, EntityEmbedding), rates.decay)
        self._features = RowOptimiser(_tables(model, FeatureEmbedding), rates.decay)
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        self._dense = torch.optim.AdamW(weights, weight_decay=rates.decay, fused=True)
        self._rates, self._steps = rates, 0

    def step(self, progress: float) -> None:
        """progress: the share of training that is done, above 0 and below 1."""
        cooled = max(0.0, progress - WARM_UP) / (1 - WARM_UP)
        share = min(progress / WARM_UP, (1 + math.cos(math.pi * cooled)) / 2)
        self._steps += 1
        self._ids.step(self._steps, share * self._rates.ids)
        self._features.step(self._steps, share * self._rates.features)
        self._dense.param_groups[0]["lr"] = share * self._rates.network
        self._dense.step()
        self._dense.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": self._ids.state + self._features.state,
            "dense": self._dense.state_dict(),
            "steps": self._steps,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for state, earlier in zip(self._ids.state + self._features.state, saved["rows"], strict=True):
            state.copy_(earlier)
        self._dense.load_state_dict(saved["dense"])
        self._steps = saved["steps"]


def _tables(model: nn.Module, owner: type[nn.Module]) -> list[torch.Tensor]:
    parts = (part for module in model.modules() if isinstance(module, owner) for part in module.children())
    return [part.weight for part in parts if isinstance(part, nn.Embedding) and part.weight.numel()]
