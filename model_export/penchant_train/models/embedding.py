"""Items, users and contexts as vectors: the sum of an id's row and its features' rows."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from penchant.bundles.features import BLANK, UNSEEN, Feature
from penchant.bundles.steps import GAP_CODES
from penchant.catalogue.vocabulary import PADDING, UNKNOWN
from penchant_train.data.dataset import POSITIONS
from penchant_train.data.entities import Column

INITIAL_SPREAD = 0.05
# Multipliers that raise these few weights' learning rate, since they must grow larger than the rest.
BEHAVIOR_PACE, POSITION_PACE = 3.0, 5.0


class Bags:
    """A column's weighted rows, worked out once for each distinct value."""

    def __init__(self, feature: Feature, column: Column) -> None:
        self._codes = column.codes
        self._rows, self._weights = feature.bags(column.values)

    def embed(self, table: nn.Embedding, index: np.ndarray, stand_ins: Tensor | None) -> Tensor:
        """index: [N]; stand_ins: [N, 1], the row that hides each value, or -1 -> [N, D]"""
        codes, device = self._codes[index], table.weight.device
        rows, weights = torch.from_numpy(self._rows[codes]), torch.from_numpy(self._weights[codes])
        if stand_ins is not None:
            rows = torch.where(stand_ins < 0, rows, stand_ins)
        return (table(rows.to(device)) * weights.to(device).unsqueeze(2)).sum(1)


class DenseBags(Bags):
    """A vector weights every row, so one matrix product embeds them all."""

    def __init__(self, feature: Feature, column: Column) -> None:
        self._codes, self._weights = column.codes, feature.dense_bags(column.values)

    def embed(self, table: nn.Embedding, index: np.ndarray, stand_ins: Tensor | None) -> Tensor:
        weights, rows = torch.from_numpy(self._weights[self._codes[index]]), torch.arange(len(table.weight))
        if stand_ins is not None:
            weights = torch.where(stand_ins < 0, weights, rows == stand_ins)
        return weights.to(table.weight.device) @ table(rows.to(table.weight.device))


def bags_of(features: Sequence[Feature], columns: Mapping[str, Column]) -> list[Bags]:
    return [
        (DenseBags if feature.kind == "vector" else Bags)(feature, columns[feature.name])
        for feature in features
    ]


class FeatureEmbedding(nn.ModuleList):
    """One table a feature. In training, a share of the values is passed off as blank or unseen."""

    def __init__(self, features: Sequence[Feature], width: int, hidden: float) -> None:
        super().__init__(table(feature.size, width) for feature in features)
        self.hidden = hidden

    def forward(self, bags: Sequence[Bags], index: np.ndarray) -> list[Tensor]:
        """index: [N] -> a vector [N, D] for each feature"""
        return [
            each.embed(
                cast(nn.Embedding, table), index, self._stand_ins(len(index)) if self.training else None
            )
            for table, each in zip(self, bags, strict=True)
        ]

    def _stand_ins(self, count: int) -> Tensor:
        draw = torch.rand(count, 1)
        return torch.where(draw < self.hidden, torch.where(draw < self.hidden / 2, BLANK, UNSEEN), -1)


class EntityEmbedding(nn.Module):
    trained: Tensor  # [rows] bool: an id without training events has no row of its own worth using

    def __init__(
        self, size: int, features: Sequence[Feature], bags: Sequence[Bags], width: int, hidden: float
    ):
        super().__init__()
        self.ids = table(size, width)
        self.features = FeatureEmbedding(features, width, hidden)
        self.register_buffer("trained", torch.ones(size, dtype=torch.bool))
        self._bags = bags

    def forward(self, *row_sets: np.ndarray) -> list[Tensor]:
        """Each [...] -> [..., D]. An id is embedded once, so that it is hidden everywhere or nowhere."""
        distinct, places = np.unique(np.concatenate([rows.ravel() for rows in row_sets]), return_inverse=True)
        device = self.trained.device
        ids = torch.from_numpy(distinct).long().to(device)
        known = self.trained[ids]
        if self.training:
            known = known & (torch.rand(len(ids)) >= self.features.hidden).to(device)
        vectors = sum(self.features(self._bags, distinct), self.ids(torch.where(known, ids, UNKNOWN)))
        vectors = vectors * (ids != PADDING).unsqueeze(1)
        spread = vectors.index_select(0, torch.from_numpy(places).to(device))
        parts = spread.split([rows.size for rows in row_sets])
        return [
            part.reshape(*rows.shape, vectors.shape[1]) for part, rows in zip(parts, row_sets, strict=True)
        ]


class StepEmbedding(nn.Module):
    """A step's behaviour and gap scale and shift its item's vector, so a return can count against it."""

    def __init__(self, behaviors: int, width: int) -> None:
        super().__init__()
        self.behavior = nn.Parameter(torch.zeros(2, behaviors + 1, 1, width))
        self.gap = nn.Parameter(torch.zeros(2, 1, GAP_CODES, width))
        self.behavior_gain = nn.Parameter(torch.zeros(behaviors + 1, 1, 1))

    def table(self) -> Tensor:
        """[2, codes, D]: the scales, and the shifts"""
        scales, shifts = self.behavior + self.gap
        return torch.stack([1 + scales + BEHAVIOR_PACE * self.behavior_gain, 0.1 * shifts]).flatten(1, 2)

    def forward(self, items: Tensor, codes: np.ndarray) -> Tensor:
        """items: [B, T, D]; codes: [B, T]"""
        index = torch.from_numpy(codes).long().to(items.device)
        scales, shifts = (nn.functional.embedding(index, part) for part in self.table())
        return torch.addcmul(shifts, items, scales)


class PositionBias(nn.Module):
    """What a place on the page adds to a logit in training. Scoring and calibration leave it out."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(POSITIONS))

    def forward(self, positions: Tensor) -> Tensor:
        bias = POSITION_PACE * self.bias[positions.long()]
        return bias - bias.mean()


def table(size: int, width: int) -> nn.Embedding:
    """With sparse gradients, so that a step's cost does not grow with the catalogue."""
    return nn.Embedding.from_pretrained(
        torch.randn(size, width).mul_(INITIAL_SPREAD), freeze=False, sparse=True
    )
