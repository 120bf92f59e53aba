"""Attention: a weight for each step of a history and each candidate."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import typeof, types

from penchant.engines.cpu_kernel.activations import exp, leaky
from penchant.engines.cpu_kernel.blocks import at_least, load, spread, store, zeros
from penchant.engines.cpu_kernel.compiler import LANES, MATRIX, REGISTERS, subroutine
from penchant.engines.cpu_kernel.layout import (
    DEPTH_STEP,
    aligned_empty,
    aligned_zeros,
    in_wide_tiles,
    pack,
    pack_weights,
    round_up,
)
from penchant.engines.cpu_kernel.precision import LENGTH, Panels, longest_row, operand, pack_panels
from penchant.engines.cpu_kernel.product import product
from penchant.engines.weights import AttentionWeights, Floats, Layer
from penchant.system.compiling import compile_kernel, inline

# The block of sums: this many outputs, by this many vectors of candidates.
ROWS, VECTORS = (8, 2) if REGISTERS == 32 else (4, 3)
TILE = VECTORS * LANES

# A layer's panels, the weight that a 1 in them stands for, its padded bias and its slope.
PanelLayer = tuple[Panels, float, Floats, float]
# The panels of `query` and of `product`, the length of each one's longest row, their slope, and later layers.
Network = tuple[Floats, Floats, float, float, float, tuple[PanelLayer, ...]]


class AttentionKernel:
    """Scores a history against candidates. One instance serves any number of threads."""

    def __init__(self, weights: AttentionWeights, fast: bool = False) -> None:
        self._softmax = weights.softmax
        if weights.query is None or weights.product is None:
            self._shape = None
            self._kernel = _compile_bilinear()
        else:
            self._shape, first = weights.query.shape, (weights.query, weights.product)
            self._network = (
                *(pack_weights(matrix, ROWS, 2 if fast else 1) for matrix in first),
                *map(longest_row, first),
                float(weights.slope),
                tuple(_pack_layer(layer, fast) for layer in weights.layers),
            )
            self._kernel = _compile_network(typeof(self._network), fast)

    def __call__(self, keys: Floats, offsets: Floats | None, candidates: Floats) -> Floats:
        """Attention [T, C], from keys [T, D], offsets [T, A1] (None if bilinear) and candidates [C, D]."""
        steps, width = keys.shape
        if candidates.shape[1] != width:  # the compiled code checks no bounds
            raise ValueError(f"Keys {keys.shape} and candidates {candidates.shape} differ in width.")
        if self._shape is None:
            scores = self._kernel(keys, candidates, self._softmax)
        elif offsets is not None and offsets.shape == (steps, self._shape[0]) and width == self._shape[1]:
            scores = self._kernel(keys, offsets, candidates, self._softmax, self._network)
        else:
            raise ValueError(f"Offsets must be [T, A1] and keys [T, D], with (A1, D) = {self._shape}.")
        return scores[:steps, : len(candidates)]


def _pack_layer(layer: Layer, fast: bool) -> PanelLayer:
    bias = pack_weights(layer.bias[:, None], ROWS).ravel()
    return *pack_panels(layer.weight, ROWS, fast), bias, float(layer.slope)


@cache
def _compile_bilinear() -> Callable[..., Floats]:
    def bilinear(keys: Floats, candidates: Floats, softmax: bool) -> Floats:
        steps, width = keys.shape
        panels = pack(keys, ROWS, width)
        scores = _padded_scores(len(panels) * ROWS, len(candidates))
        split = in_wide_tiles(len(candidates), VECTORS)
        _score_bilinear(scores, 0, pack(candidates[:split], TILE, width), panels, VECTORS)
        _score_bilinear(scores, split, pack(candidates[split:], LANES, width), panels, 1)
        if softmax:
            _softmax(scores, steps, len(candidates))
        return scores

    return compile_kernel(bilinear, MATRIX, MATRIX, types.boolean)


@cache
def _compile_network(network_type: types.Type, fast: bool) -> Callable[..., Floats]:
    group = 2 if fast else 1

    def mlp(keys: Floats, offsets: Floats, candidates: Floats, softmax: bool, network: Network) -> Floats:
        query, times, query_length, times_length, slope, layers = network
        panels, depth = len(query), round_up(keys.shape[1], DEPTH_STEP)
        folded, bias = aligned_empty(query.shape), aligned_zeros((panels * ROWS,))
        rounded = np.empty(query.shape, np.int16) if fast else folded
        repeated = aligned_zeros((query.shape[1] * query.shape[2],))
        for layer in layers:
            panels = max(panels, len(layer[0]))
        scratch = aligned_empty((3, max(panels * ROWS, depth), TILE))

        scores = _padded_scores(len(keys), len(candidates))
        split = in_wide_tiles(len(candidates), VECTORS)
        wide, narrow = pack(candidates[:split], TILE, depth), pack(candidates[split:], LANES, depth)
        for step in range(len(keys)):
            _fold_step(folded, query, times, keys[step], repeated, group)
            unit = _round_step(rounded, folded, query_length, times_length, keys[step]) if fast else 1.0
            for row in range(offsets.shape[1]):
                bias[row] = offsets[step, row]
            first = rounded, unit, bias, slope
            _score_network(scores, step, 0, wide, first, layers, scratch, VECTORS)
            _score_network(scores, step, split, narrow, first, layers, scratch, 1)
        if softmax:
            _softmax(scores, len(keys), len(candidates))
        return scores

    return compile_kernel(mlp, MATRIX, MATRIX, MATRIX, types.boolean, network_type)


@inline
def _padded_scores(steps: int, candidates: int) -> Floats:
    # An odd number of vectors a row: at a power-of-two stride, a column would fill only a few cache sets.
    return aligned_empty((steps, ((candidates + LANES - 1) // LANES | 1) * LANES))


@subroutine
def _score_bilinear(scores: Floats, column: int, tiles: Floats, keys: Floats, vectors: int) -> None:
    """Fill scores [T, C] from `column` on, for tiles [n, D, lanes] and panels of keys [T / ROWS, D, ROWS]."""
    for tile in range(len(tiles)):
        for panel in range(len(keys)):
            block = product(zeros(ROWS, vectors), keys[panel], tiles[tile], None)
            store(scores, panel * ROWS, column + tile * vectors * LANES, block)


@subroutine
def _fold_step(
    folded: Floats, query: Floats, times: Floats, key: Floats, repeated: Floats, group: int
) -> None:
    """Write the first layer's weights as they are for one step, a plain function of the candidate."""
    # With the key laid out like a panel, the fold is a flat loop, which LLVM vectorises.
    for k in range(len(key)):
        for row in range(ROWS):
            repeated[(k // group * ROWS + row) * group + k % group] = key[k]
    for panel in range(len(folded)):
        weights, base, factor = folded[panel].flat, query[panel].flat, times[panel].flat
        for i in range(len(repeated)):
            weights[i] = base[i] + factor[i] * repeated[i]


@subroutine
def _round_step(
    rounded: Panels, folded: Floats, query_length: float, times_length: float, key: Floats
) -> float:
    """Round a step's weights to integers, and return the weight that a 1 stands for."""
    largest = 0.0
    for value in key:
        largest = max(largest, abs(value))
    unit = (query_length + times_length * largest) / LENGTH  # no folded row is longer
    target, source, gain = rounded.flat, folded.flat, np.float32(1 / unit)
    for i in range(folded.size):
        target[i] = np.int32(np.rint(source[i] * gain))
    return unit


@subroutine
def _score_network(
    scores: Floats,
    step: int,
    column: int,
    tiles: Floats,
    first: PanelLayer,
    layers: tuple[PanelLayer, ...],
    scratch: Floats,
    vectors: int,
) -> None:
    """Fill `scores[step]` from `column` on, for tiles [n, D, lanes]. Scratch is [3, out, lanes]."""
    last, spare = len(layers) - 1, scratch[2]
    for tile in range(len(tiles)):
        inputs = tiles[tile]
        for index in range(last + 1):
            weights, unit, bias, slope = layers[index - 1] if index else first
            source, scale = operand(weights, unit, inputs, spare, vectors)
            inputs = scratch[index % 2]
            for panel in range(len(weights)):
                block = product(spread(bias, panel * ROWS, ROWS, vectors), weights[panel], source, scale)
                store(inputs, panel * ROWS, 0, leaky(block, slope))
        weights, unit, bias, _ = layers[last]
        source, scale = operand(weights, unit, inputs, spare, vectors)
        score = product(spread(bias, 0, 1, vectors), weights[0], source, scale)
        store(scores, step, column + tile * vectors * LANES, score)


@subroutine
def _softmax(scores: Floats, steps: int, candidates: int) -> None:
    """Normalise each column of `scores[:steps, :candidates]` in place."""
    for column in range(0, candidates, LANES):
        peak = zeros(1, 1) - np.inf
        for step in range(steps):
            peak = at_least(load(scores, step, column, 1, 1), peak)
        # Kahan's sum: a plain one would drop a long tail of small weights after one large one.
        total = excess = zeros(1, 1)
        for step in range(steps):
            weight = exp(load(scores, step, column, 1, 1) - peak)
            store(scores, step, column, weight)
            addend, before = weight - excess, total
            total = before + addend
            excess = (total - before) - addend
        share = (zeros(1, 1) + 1) / total
        for step in range(steps):
            store(scores, step, column, load(scores, step, column, 1, 1) * share)
