"""Moving another model's weights into our modules.

Others concatenate a layer's inputs. We sum its parts, so that the user's share is worked out once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from penchant_train.models.heads import Tower


class Dense(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor  # [outputs]


class Perceptron(NamedTuple):
    """Layers down to one number, with an activation between each two."""

    layers: Sequence[Dense]
    activations: Sequence[nn.Module]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(len(layer.bias) for layer in self.layers[:-1])


def architecture(attention: Perceptron, head: Perceptron) -> dict[str, Any]:
    """The settings that every imported model has in common."""
    return {
        "attention": "mlp",
        "attention_layers": attention.widths,
        "head_layers": head.widths,
        "products": False,
        "popularity_prior": False,
    }


def with_reserved_rows(real: Tensor) -> Tensor:
    """[ids, D] -> [2 + ids, D]: padding, and the unknown id as the mean of the real ones."""
    return torch.cat([torch.zeros_like(real[:1]), real.mean(0, keepdim=True), real])


def fill_attention(stage: Any, source: Perceptron, query_first: bool) -> None:
    """`source` reads `[a, b, a - b, a * b]`, where a is the query or the step, and b is the other."""
    of_a, of_b, of_difference, of_product = source.layers[0].weight.chunk(4, 1)
    of_a, of_b = of_a + of_difference, of_b - of_difference
    of_query, of_step = (of_a, of_b) if query_first else (of_b, of_a)
    fill(stage.query.weight, of_query)
    fill(stage.product.weight, of_product)
    fill_linear(stage.step, Dense(of_step, source.layers[0].bias))
    _fill_tower(stage.tower, source)


def fill_head(network: Any, source: Perceptron, candidate: Tensor, interest: Tensor, profile: Tensor) -> None:
    """The last three are the columns of `source`'s first weight that read each input."""
    head = network.stages["head"]
    fill(head.candidate.weight, candidate)
    fill(head.interest.weight, interest)
    fill_linear(network.bias.layer, Dense(profile, source.layers[0].bias))
    _fill_tower(head.tower, source)


def fill_linear(linear: nn.Linear, source: Dense) -> None:
    fill(linear.weight, source.weight)
    fill(linear.bias, source.bias)


def fill(own: Tensor, source: Tensor) -> None:
    """Where ours is wider, the rest is zero."""
    own.zero_()[tuple(map(slice, source.shape))] = source


def _fill_tower(tower: Tower, source: Perceptron) -> None:
    linears = [layer for layer in tower if isinstance(layer, nn.Linear)]
    for at, (linear, layer) in enumerate(zip(linears, source.layers[1:], strict=True)):
        tower[2 * at] = source.activations[at]
        fill_linear(linear, layer)


def prelu(slopes: Tensor) -> nn.PReLU:
    """slopes: [1] or [channels]. Equal ones become one, which the fused kernels can take."""
    slopes = slopes[:1] if (slopes == slopes[0]).all() else slopes
    activation = nn.PReLU(len(slopes))
    activation.load_state_dict({"weight": slopes})
    return activation
