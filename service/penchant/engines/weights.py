"""The weights of DIEN's hot loop, as the fused kernels take them.

D is the candidate's width, H the state's, and A1 that of the attention network's first layer. All that
depends on the user alone (`keys`, `offsets` and `drive`) comes from the encoder with each request.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Layer:
    """A dense layer and the leaky ReLU after it."""

    weight: Floats  # [out, in]
    bias: Floats  # [out]
    slope: float  # 0 is ReLU and 1 is no activation; a learned slope may be negative or above 1

    @classmethod
    def without_bias(cls, weight: Floats, slope: float = 1.0) -> "Layer":
        return cls(weight, np.zeros(len(weight), np.float32), slope)


@dataclass(frozen=True)
class EncoderWeights:
    """A GRU with torch's gates r, z and n, and linear layers over its states, which are S wide."""

    input: Layer  # [3S, D]
    hidden: Layer  # [3S, S]
    readers: dict[str, Layer]  # by the name of the value that each gives at every step
    scan: bool  # the drive is a scan's, and so is activated: u, and then u * n
    profile: Layer  # gives the head's `bias`
    taste: Layer | None  # reads the last state, and is added to the items' fading sum
    fading: float  # an item's weight in that sum falls with this power of its age


@dataclass(frozen=True)
class AttentionWeights:
    """How step t is scored against a candidate q.

    Bilinear, when `query` is None: `keys[t] . q`, and only `softmax` is read.
    Otherwise `leaky((query + product * keys[t]) @ q + offsets[t], slope)` goes through `layers`.
    """

    softmax: bool  # False: the raw scores are the weights, as in DIN
    query: Floats | None = None  # [A1, D]
    product: Floats | None = None  # [A1, D]
    slope: float = 1.0
    layers: tuple[Layer, ...] = ()  # one or more; the last has one output and slope 1

    def __post_init__(self) -> None:
        # Kernels check no bounds, so weights that do not fit together must never reach one.
        if self.query is None:
            return
        widths = [len(self.query), *(len(layer.bias) for layer in self.layers)]
        shapes = [layer.weight.shape for layer in self.layers]
        chained = bool(shapes) and widths[-1] == 1 and shapes == list(zip(widths[1:], widths, strict=False))
        if not chained or self.product is None or self.product.shape != self.query.shape:
            raise ValueError(
                f"Attention's weights do not lead from {self.query.shape} to one score: {shapes}."
            )


@dataclass(frozen=True)
class EvolutionWeights:
    """The gated cell that attention steers. Rows are r, u, n, and u weights the new value.

    The input term of step t is `drive[t] + input_bias`, or for AIGRU `a_t * drive[t] + input_bias`.
    """

    variant: Literal["augru", "agru", "aigru"]
    input_bias: Floats  # [3H]
    hidden_weight: Floats  # [3H, H]
    hidden_bias: Floats  # [3H]

    def __post_init__(self) -> None:
        width = self.hidden_weight.shape[1]
        shapes = self.input_bias.shape, self.hidden_weight.shape, self.hidden_bias.shape
        if shapes != ((3 * width,), (3 * width, width), (3 * width,)):
            raise ValueError(f"Evolution's weights must be [3H], [3H, H] and [3H], but are {shapes}.")


@dataclass(frozen=True)
class HeadWeights:
    """`leaky(candidate @ q + interest @ s + product @ p + bias, slope)` goes through `layers`.

    Only a head with `lift` has p, which is `(lift @ s + taste) * q`. Its sum is also added to the logit.
    """

    candidate: Floats  # [F, D]
    interest: Floats  # [F, H]
    product: Floats | None  # [F, D]
    lift: Floats | None  # [D, H]
    slope: float
    layers: tuple[Layer, ...]
