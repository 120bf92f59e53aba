"""Copies a DeepCTR-Torch model's layers into Penchant's network.

An item's vector may be wider here, by the attributes that have no history. Only the head reads those:
every other weight is padded with zeros.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from penchant.errors import UserError
from penchant_train.importers import copy_weights
from penchant_train.importers.copy_weights import Dense, Perceptron
from penchant_train.importers.deepctr.column_roles import ColumnRoles
from penchant_train.importers.deepctr.columns import Columns, Field
from penchant_train.models.dien import Din
from penchant_train.models.network import Values
from penchant_train.models.recipe import Recipe, recipe_for
from penchant_train.models.scorer import Scorer

ELEMENTWISE = (nn.Sigmoid, nn.Tanh, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU)


class DeepCtrNetwork:
    """A DeepCTR-Torch model, with batch norm folded."""

    def __init__(self, model: Any) -> None:
        ancestors = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__}
        if ancestors.isdisjoint({("deepctr_torch", "DIEN"), ("deepctr_torch", "DIN")}):
            raise UserError(
                f"import_model takes DeepCTR-Torch's DIEN or DIN, not a {type(model).__name__}. "
                "For the checkpoint of a plain DIEN, use `penchant import`"
            )
        if model.out.task != "binary":
            raise UserError(
                f"task={model.out.task!r} cannot be imported: Penchant's scores are probabilities"
            )
        self._model = model
        self.kind = "dien" if ("deepctr_torch", "DIEN") in ancestors else "din"
        self._gru_type = model.interest_evolution.gru_type.lower() if self.kind == "dien" else None
        pooling = model.interest_evolution.attention if self._gru_type else model.attention
        self._softmax = bool(pooling.weight_normalization)
        self.attention = _perceptron(pooling.local_att.dnn, _dense(pooling.local_att.dense), "att_activation")
        last = model.linear if self._gru_type else model.dnn_linear
        self.head = _perceptron(model.dnn, Dense(last.weight.cpu(), model.out.bias.cpu()), "dnn_activation")

    @property
    def _pools(self) -> bool:
        return self._gru_type in (None, "gru")

    def recipe(self, columns: Columns, roles: ColumnRoles) -> Recipe:
        return recipe_for(
            "din" if self._pools else "dien",
            evolution="gru" if self._pools else self._gru_type,
            history_length=columns.steps,
            width=_width(roles.items.fields),
            state_width=_width(columns.query),
            user_width=_width(roles.users.fields),
            context_width=_width(roles.context) or 1,
            **copy_weights.architecture(self.attention, self.head),
        )

    def fill_network(self, scorer: Scorer, columns: Columns, roles: ColumnRoles) -> None:
        if self._pools:
            scorer.network = Pooling(scorer.recipe, scorer.profile_width, grus=2 if self._gru_type else 0)
        network: Any = scorer.network
        network.stages.attend.softmax = self._softmax
        copy_weights.fill_attention(network.stages.attend, self.attention, query_first=True)
        candidate, profile = (
            torch.cat([columns.interest[:, :0], *(field.head for field in fields)], 1)
            for fields in (roles.items.fields, roles.users.fields + roles.context)
        )
        copy_weights.fill_head(network, self.head, candidate, columns.interest, profile)
        if self._gru_type:
            self._fill_recurrences(network)
        elif self._softmax:  # a softmax over no steps spreads evenly over the padding
            padding = torch.cat([(field.past or field).table[0] for field in columns.keys])
            network.when_empty.copy_(columns.interest @ padding)

    def _fill_recurrences(self, network: Any) -> None:
        first, second = self._model.interest_extractor.gru, self._model.interest_evolution.interest_evolution
        if self._pools:
            _fill_gru(network.grus[0], first)
            _fill_gru(network.grus[1], second)
            return
        _fill_gru(network.extractor, first)
        for linear, side in ((network.stages.evolve.input, "ih"), (network.stages.evolve.hidden, "hh")):
            if self._gru_type == "aigru":
                tensors = (_flip_update(getattr(second, f"{name}_{side}_l0")) for name in Dense._fields)
            else:
                tensors = (getattr(second.rnn, f"{name}_{side}") for name in Dense._fields)
            copy_weights.fill_linear(linear, Dense(*tensors))


class Pooling(Din):
    """The library's DIN, and its DIEN with `gru_type="GRU"`: attention pools the output of two GRUs."""

    when_empty: Tensor  # added to the head's first layer when there is no history

    def __init__(self, recipe: Recipe, profile_width: int, grus: int) -> None:
        super().__init__(recipe, profile_width)
        self.grus = nn.ModuleList(nn.GRU(recipe.width, recipe.width, batch_first=True) for _ in range(grus))
        self.register_buffer("when_empty", torch.zeros(recipe.head_layers[0]))

    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        for gru in self.grus:
            history, _ = gru(history)
        state = super().encode(history, length, profile)
        return state | {"bias": state["bias"] + (length == 0).unsqueeze(2) * self.when_empty}


class Dice(nn.Module):
    """DIN's activation: a PReLU whose corner is a sigmoid of the normalised input."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.scale, self.shift = map(nn.Parameter, _scale_and_shift(source.bn))
        self.slope = nn.Parameter(source.alpha.flatten().cpu().clone())

    def forward(self, values: Tensor) -> Tensor:
        """[N, width] -> [N, width]"""
        return values * (self.slope + (1 - self.slope) * torch.sigmoid(values * self.scale + self.shift))


def _perceptron(dnn: Any, last: Dense, option: str) -> Perceptron:
    layers = [_dense(linear) for linear in dnn.linears]
    for at, norm in enumerate(dnn.bn if dnn.use_bn else ()):
        scale, shift = _scale_and_shift(norm)
        layers[at] = Dense(layers[at].weight * scale.unsqueeze(1), layers[at].bias * scale + shift)
    return Perceptron([*layers, last], [_activation(layer, option) for layer in dnn.activation_layers])


def _activation(layer: Any, option: str) -> nn.Module:
    """As a leaky ReLU wherever it is one, because the fused kernels have that."""
    name = type(layer).__name__
    if name in ("ReLU", "Identity"):
        return nn.LeakyReLU(0.0 if name == "ReLU" else 1.0)
    if name == "PReLU":
        return copy_weights.prelu(layer.weight.cpu())
    if name == "Dice":
        return Dice(layer)
    if type(layer) in ELEMENTWISE:
        return copy.deepcopy(layer)
    known = ", ".join(["linear", "relu", "prelu", "dice", *(kind.__name__ for kind in ELEMENTWISE)])
    raise UserError(f"{option}={name} cannot be imported. Train with one of: {known}")


def _scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """The scale and shift that a batch norm applies once training is over."""
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return scale.cpu(), (norm.bias - norm.running_mean * scale).cpu()


def _dense(linear: nn.Linear) -> Dense:
    return Dense(linear.weight.cpu(), linear.bias.cpu())


def _fill_gru(own: nn.GRU, source: nn.GRU) -> None:
    for name, parameter in own.named_parameters():
        copy_weights.fill(parameter.unflatten(0, (3, -1)), getattr(source, name).unflatten(0, (3, -1)))


def _flip_update(gates: Tensor) -> Tensor:
    """Torch's update gate weights the old state and ours the new, and 1 - sigmoid(x) is sigmoid(-x)."""
    reset, update, new = gates.chunk(3)
    return torch.cat([reset, -update, new])


def _width(fields: Sequence[Field]) -> int:
    return sum(field.width for field in fields)
