"""Dense layers on rows. A layer's units lie in the lanes, so that even a single row fills them."""

from collections.abc import Callable
from functools import cache

from numba import typeof, types
from numba.extending import register_jitable

from penchant.engines.cpu_kernel.activations import leaky
from penchant.engines.cpu_kernel.blocks import load, store, zeros
from penchant.engines.cpu_kernel.compiler import LANES, MATRIX, REGISTERS, subroutine
from penchant.engines.cpu_kernel.layout import aligned_empty, as_matrix, pack_weights, round_up
from penchant.engines.cpu_kernel.product import product
from penchant.engines.weights import Floats, Layer
from penchant.system.compiling import compile_kernel, inline

# The block of sums: this many rows, by this many vectors of units.
ROWS, VECTORS = (8, 2) if REGISTERS == 32 else (6, 2)
STRIP = VECTORS * LANES

# A layer's weights [out / STRIP, in, STRIP], its bias [1, out], both padded with zeros, and its slope.
Dense = tuple[Floats, Floats, float]


def pack_dense(layer: Layer) -> Dense:
    bias = pack_weights(layer.bias[:, None], STRIP).reshape(1, -1)
    return pack_weights(layer.weight, STRIP), bias, float(layer.slope)


class DenseKernel:
    """One layer, from rows [N, in] to [N, out]."""

    def __init__(self, layer: Layer) -> None:
        self._outputs, self._inputs = layer.weight.shape
        self._layer = pack_dense(layer)
        self._kernel = _compile(typeof(self._layer))

    def __call__(self, rows: Floats) -> Floats:
        if rows.shape[1] != self._inputs:  # the compiled code checks no bounds
            raise ValueError(f"Rows are {rows.shape}, but must be {self._inputs} wide.")
        return self._kernel(rows, self._layer)[:, : self._outputs]


@cache
def _compile(layer_type: types.Type) -> Callable[..., Floats]:
    def one_layer(rows: Floats, layer: Dense) -> Floats:
        return dense(rows, layer)

    return compile_kernel(one_layer, MATRIX, layer_type)


@register_jitable(inline="always")
def padded(width: int) -> int:
    return round_up(width, STRIP)


@inline
def dense(rows: Floats, layer: Dense) -> Floats:
    """[N, in] -> [N, out], padded with zeros. Where `rows` is narrower, the missing inputs count as zero."""
    return _dense(as_matrix(rows), layer)


@register_jitable
def _dense(rows: Floats, layer: Dense) -> Floats:
    outputs = aligned_empty((len(rows), layer[1].shape[1]))
    whole = len(rows) // ROWS * ROWS
    _fill(outputs, rows, layer, 0, whole, ROWS)
    _fill(outputs, rows, layer, whole, len(rows), 1)
    return outputs


@subroutine
def _fill(outputs: Floats, rows: Floats, layer: Dense, start: int, stop: int, count: int) -> None:
    """Fill `outputs[start:stop]`, `count` rows at a time."""
    weights, bias, slope = layer
    columns = rows[:, : weights.shape[1]].T
    for first in range(start, stop, count):
        for strip in range(len(weights)):
            total = zeros(count, VECTORS) + load(bias, 0, strip * STRIP, 1, VECTORS)
            total = product(total, columns[:, first:], weights[strip], None)
            store(outputs, first, strip * STRIP, leaky(total, slope))
