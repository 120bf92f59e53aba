"""Attention: a weight for each step of a history and each candidate."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import typeof, types

from penchant.compiling import compile_kernel, inline
from penchant.engines.cpu_kernel.activations import exp, leaky
from penchant.engines.cpu_kernel.blocks import at_least, load, spread, store, zeros
from penchant.engines.cpu_kernel.compiler import LANES, MATRIX, REGISTERS, subroutine
from penchant.engines.cpu_kernel.layout import aligned_zeros, in_wide_tiles, pack
from penchant.engines.cpu_kernel.product import product
from penchant.engines.weights import AttentionWeights, Floats, Layer

# The block of sums: this many outputs, by this many vectors of candidates.
ROWS, VECTORS = (8, 2) if REGISTERS == 32 else (4, 3)
TILE = VECTORS * LANES

# A layer's panels [out / ROWS, in, ROWS], its padded bias and its slope.
Dense = tuple[Floats, Floats, float]
# The panels of `query` and of `product`, their slope, and the layers after them.
Network = tuple[Floats, Floats, float, tuple[Dense, ...]]


class Attention:
    """Scores a history against candidates. One instance serves any number of threads."""

    def __init__(self, weights: AttentionWeights) -> None:
        self._softmax = weights.softmax
        if weights.query is None or weights.product is None:
            self._shape = None
            self._kernel = _compile_bilinear()
        else:
            self._shape = weights.query.shape
            layers = tuple(map(_pack_layer, weights.layers))
            self._network = (
                pack(weights.query, ROWS),
                pack(weights.product, ROWS),
                float(weights.slope),
                layers,
            )
            self._kernel = _compile_network(typeof(self._network))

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


def _pack_layer(layer: Layer) -> Dense:
    return pack(layer.weight, ROWS), pack(layer.bias[:, None], ROWS).ravel(), float(layer.slope)


@cache
def _compile_bilinear() -> Callable[..., Floats]:
    def bilinear(keys: Floats, candidates: Floats, softmax: bool) -> Floats:
        panels = pack(keys, ROWS)
        scores = _padded_scores(len(panels) * ROWS, len(candidates))
        split = in_wide_tiles(len(candidates), VECTORS)
        _score_bilinear(scores, 0, pack(candidates[:split], TILE), panels, VECTORS)
        _score_bilinear(scores, split, pack(candidates[split:], LANES), panels, 1)
        if softmax:
            _softmax(scores, len(keys), len(candidates))
        return scores

    return compile_kernel(bilinear, MATRIX, MATRIX, types.boolean)


@cache
def _compile_network(network_type: types.Type) -> Callable[..., Floats]:
    def mlp(keys: Floats, offsets: Floats, candidates: Floats, softmax: bool, network: Network) -> Floats:
        query, times, slope, layers = network
        panels, width, _ = query.shape
        first = aligned_zeros(query.shape), aligned_zeros((panels * ROWS,)), slope
        repeated = aligned_zeros((width * ROWS,))
        for layer in layers:
            panels = max(panels, len(layer[0]))
        scratch = aligned_zeros((2, panels * ROWS, TILE))

        scores = _padded_scores(len(keys), len(candidates))
        split = in_wide_tiles(len(candidates), VECTORS)
        wide, narrow = pack(candidates[:split], TILE), pack(candidates[split:], LANES)
        for step in range(len(keys)):
            _fold_step(first, query, times, keys[step], offsets[step], repeated)
            _score_network(scores, step, 0, wide, first, layers, scratch, VECTORS)
            _score_network(scores, step, split, narrow, first, layers, scratch, 1)
        if softmax:
            _softmax(scores, len(keys), len(candidates))
        return scores

    return compile_kernel(mlp, MATRIX, MATRIX, MATRIX, types.boolean, network_type)


@inline
def _padded_scores(steps: int, candidates: int) -> Floats:
    # An odd number of vectors a row: at a power-of-two stride, a column would fill only a few cache sets.
    return aligned_zeros((steps, ((candidates + LANES - 1) // LANES | 1) * LANES))


@subroutine
def _score_bilinear(scores: Floats, column: int, tiles: Floats, keys: Floats, vectors: int) -> None:
    """Fill scores [T, C] from `column` on, for tiles [n, D, lanes] and panels of keys [T / ROWS, D, ROWS]."""
    for tile in range(len(tiles)):
        for panel in range(len(keys)):
            block = product(zeros(ROWS, vectors), keys[panel], tiles[tile])
            store(scores, panel * ROWS, column + tile * vectors * LANES, block)


@subroutine
def _fold_step(
    first: Dense, query: Floats, times: Floats, key: Floats, offset: Floats, repeated: Floats
) -> None:
    """Write the first layer as it is for one step, a plain function of the candidate."""
    weights, bias, _ = first
    # With the key laid out like a panel, the fold is a flat loop, which LLVM vectorises.
    for k in range(len(key)):
        for row in range(ROWS):
            repeated[k * ROWS + row] = key[k]
    for panel in range(len(weights)):
        folded, base, factor = weights[panel].flat, query[panel].flat, times[panel].flat
        for i in range(len(repeated)):
            folded[i] = base[i] + factor[i] * repeated[i]
    for unit in range(len(offset)):
        bias[unit] = offset[unit]


@subroutine
def _score_network(
    scores: Floats,
    step: int,
    column: int,
    tiles: Floats,
    first: Dense,
    layers: tuple[Dense, ...],
    scratch: Floats,
    vectors: int,
) -> None:
    """Fill `scores[step]` from `column` on, for tiles [n, D, lanes]. Scratch is [2, out, lanes]."""
    for tile in range(len(tiles)):
        _dense(scratch[0], first, tiles[tile], vectors)
        last = len(layers) - 1
        for index in range(last):
            _dense(scratch[1 - index % 2], layers[index], scratch[index % 2], vectors)
        weights, bias, _ = layers[last]
        score = product(spread(bias, 0, 1, vectors), weights[0], scratch[last % 2])
        store(scores, step, column + tile * vectors * LANES, score)


@inline
def _dense(outputs: Floats, layer: Dense, inputs: Floats, vectors: int) -> None:
    """One layer, from a tile of inputs [in, lanes] to outputs [out, lanes]."""
    weights, bias, slope = layer
    for panel in range(len(weights)):
        block = product(spread(bias, panel * ROWS, ROWS, vectors), weights[panel], inputs)
        store(outputs, panel * ROWS, 0, leaky(block, slope))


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
        for step in range(steps):
            store(scores, step, column, load(scores, step, column, 1, 1) / total)
