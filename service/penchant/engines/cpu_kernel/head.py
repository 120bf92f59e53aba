"""The head: from a candidate and its interest to a logit."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import typeof, types

from penchant.engines.cpu_kernel.blocks import fma, load, store, total, zeros
from penchant.engines.cpu_kernel.compiler import CONTIGUOUS, MATRIX, subroutine
from penchant.engines.cpu_kernel.dense import STRIP, VECTORS, Dense, dense, pack_dense, padded
from penchant.engines.cpu_kernel.layout import aligned_zeros, copy
from penchant.engines.weights import Floats, HeadWeights, Layer
from penchant.system.compiling import compile_kernel, inline

BATCH = 48  # candidates whose activations stay in the caches between layers; a multiple of `dense.ROWS`


class HeadKernel:
    """One instance serves any number of threads."""

    def __init__(self, weights: HeadWeights) -> None:
        *hidden, last = weights.layers
        (self._units, self._width), self._state_width = weights.candidate.shape, weights.interest.shape[1]
        self._products = weights.lift is not None
        # The first layer reads q, p and then s, which is left out when there is no history.
        parts = [part for part in (weights.candidate, weights.product, weights.interest) if part is not None]
        lift = weights.interest[:0] if weights.lift is None else weights.lift
        first = Layer.without_bias(np.hstack(parts), weights.slope)
        layers = tuple(map(pack_dense, (Layer.without_bias(lift), first, *hidden)))
        # The last layer has one unit, so its weights are laid out as a row.
        _, row, _ = pack_dense(Layer(last.weight.T, last.weight[0], 1))
        self._weights = layers, row, float(last.bias[0])
        self._kernel = _compile(*map(typeof, self._weights))

    def __call__(self, candidates: Floats, interest: Floats, bias: Floats, taste: Floats | None) -> Floats:
        """Logits [C], from candidates [C, D], interest [C, H] or [C, 0], bias [1, F] and taste [1, D]."""
        count, width = candidates.shape
        if (  # the compiled code checks no bounds
            width != self._width
            or interest.shape not in ((count, self._state_width), (count, 0))
            or bias.shape != (1, self._units)
            or (self._products and (taste is None or taste.shape != (1, width)))
        ):
            raise ValueError(f"The head's inputs do not fit D = {self._width} and H = {self._state_width}.")
        taste = bias if taste is None else taste  # not read
        return self._kernel(np.ascontiguousarray(candidates), interest, bias, taste, *self._weights)


@cache
def _compile(*weight_types: types.Type) -> Callable[..., Floats]:
    def head(
        candidates: Floats,
        interest: Floats,
        bias: Floats,
        taste: Floats,
        layers: tuple[Dense, ...],
        last_weight: Floats,
        last_bias: float,
    ) -> Floats:
        count, width = candidates.shape
        products = len(layers[0][0]) > 0
        lift = _with_bias(layers[0], taste[:, : width * products])
        first = _with_bias(layers[1], bias)
        before_interest = width + width * products
        inputs = before_interest + interest.shape[1]
        joined = aligned_zeros((min(count, BATCH), padded(inputs) + STRIP))
        logits = np.empty(count, np.float32)
        for start in range(0, count, BATCH):
            size = min(BATCH, count - start)
            states, out = interest[start : start + size], logits[start : start + size]
            copy(joined, candidates[start:], size, width)
            for row in range(size):
                out[row] = last_bias
            if products:
                _multiply(out, joined, dense(states, lift), width)
            copy(joined[:, before_interest:], states, size, states.shape[1])
            hidden = dense(joined[:size, :inputs], first)
            for index in range(2, len(layers)):
                hidden = dense(hidden, layers[index])
            _add_last_layer(out, hidden, last_weight)
        return logits

    return compile_kernel(head, CONTIGUOUS, MATRIX, MATRIX, MATRIX, *weight_types)


@inline
def _with_bias(layer: Dense, bias: Floats) -> Dense:
    """A layer whose bias is the user's."""
    weights, unused, slope = layer
    whole = aligned_zeros(unused.shape)
    copy(whole, bias, 1, bias.shape[1])
    return weights, whole, slope


@subroutine
def _multiply(logits: Floats, joined: Floats, lifted: Floats, width: int) -> None:
    """Write `p = lifted * q` after q in each row of `joined`, and add its sum to the logit."""
    for row in range(len(logits)):
        store(joined, row, width, zeros(1, VECTORS))  # a last strip reads past q, where a NaN may be left
        sums = zeros(1, VECTORS)
        for unit in range(0, width, STRIP):
            p = load(lifted, row, unit, 1, VECTORS) * load(joined, row, unit, 1, VECTORS)
            store(lifted, row, unit, p)
            sums = sums + p
        for unit in range(0, width, STRIP):
            store(joined, row, width + unit, load(lifted, row, unit, 1, VECTORS))
        logits[row] += total(sums)


@subroutine
def _add_last_layer(logits: Floats, hidden: Floats, weight: Floats) -> None:
    for row in range(len(logits)):
        sums = zeros(1, VECTORS)
        for unit in range(0, weight.shape[1], STRIP):
            sums = fma(load(hidden, row, unit, 1, VECTORS), load(weight, 0, unit, 1, VECTORS), sums)
        logits[row] += total(sums)
