"""Attention: a weight for each step of a history and each candidate."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from penchant.engines.cpu_kernel.activations import exp, leaky
from penchant.engines.cpu_kernel.blocks import at_least, load, spread, store, zeros
from penchant.engines.cpu_kernel.compiler import (
    LANES,
    REGISTERS,
    compile_kernel,
    floats,
    inner_loop,
    subroutine,
)
from penchant.engines.cpu_kernel.product import aligned_zeros, in_wide_tiles, pack, product
from penchant.engines.weights import AttentionWeights, Floats, Layer

# The block of sums: as large as fits in the registers beside a row of inputs and a weight.
ROWS, VECTORS = (8, 3) if REGISTERS == 32 else (5, 2)

# A layer's panels [out / ROWS, in, ROWS], its padded bias and its slope.
Packed = tuple[Floats, Floats, float]


class Attention:
    """Scores a history against candidates. One instance serves any number of threads."""

    def __init__(self, weights: AttentionWeights) -> None:
        self._softmax = weights.softmax
        self._network: tuple[Floats, Floats, float, tuple[Packed, ...]] | None = None
        if weights.query is None or weights.product is None:
            self._kernel = _compile_bilinear()
        else:
            layers = tuple(map(_pack_layer, weights.layers))
            self._network = pack(weights.query, ROWS), pack(weights.product, ROWS), weights.slope, layers
            self._widths = weights.query.shape
            self._kernel = _compile_network(len(layers))

    def __call__(self, keys: Floats, offsets: Floats | None, candidates: Floats) -> Floats:
        """Attention [T, C], from keys [T, D], offsets [T, A1] (None if bilinear) and candidates [C, D]."""
        keys, candidates = np.ascontiguousarray(keys), np.ascontiguousarray(candidates)
        steps, width = keys.shape
        # The compiled code checks no bounds.
        if candidates.shape[1] != width:
            raise ValueError(f"Keys {keys.shape} and candidates {candidates.shape} differ in width.")
        if self._network is None:
            scores = self._kernel(keys, candidates, self._softmax)
        elif offsets is None or offsets.shape != (steps, self._widths[0]) or width != self._widths[1]:
            raise ValueError(
                f"Attention needs offsets [T, A1] and keys [T, D], with (A1, D) = {self._widths}."
            )
        else:
            scores = self._kernel(
                keys, np.ascontiguousarray(offsets), candidates, self._softmax, *self._network
            )
        return scores[:steps, : len(candidates)]


def _pack_layer(layer: Layer) -> Packed:
    return pack(layer.weight, ROWS), pack(layer.bias[:, None], ROWS).ravel(), float(layer.slope)


@cache
def _compile_bilinear() -> Callable[..., Floats]:
    def bilinear(keys: Floats, candidates: Floats, softmax: bool) -> Floats:
        panels = pack(keys, ROWS)
        scores = _padded_scores(len(panels) * ROWS, len(candidates))
        wide = in_wide_tiles(len(candidates), VECTORS)
        _score_bilinear(scores, 0, pack(candidates[:wide], VECTORS * LANES), panels, VECTORS)
        _score_bilinear(scores, wide, pack(candidates[wide:], LANES), panels, 1)
        if softmax:
            _softmax(scores, len(keys))
        return scores

    return compile_kernel(bilinear, floats(2), floats(2), types.boolean)


@cache
def _compile_network(depth: int) -> Callable[..., Floats]:
    def network(
        keys: Floats,
        offsets: Floats,
        candidates: Floats,
        softmax: bool,
        query: Floats,
        times: Floats,
        slope: float,
        layers: tuple[Packed, ...],
    ) -> Floats:
        scores = _padded_scores(len(keys), len(candidates))
        split = in_wide_tiles(len(candidates), VECTORS)
        wide, narrow = pack(candidates[:split], VECTORS * LANES), pack(candidates[split:], LANES)
        panels, width, _ = query.shape
        first = aligned_zeros(panels, width, ROWS), np.zeros(panels * ROWS, np.float32), slope
        for layer in layers:
            panels = max(panels, len(layer[0]))
        scratch = aligned_zeros(2, panels * ROWS, VECTORS * LANES)
        for step in range(len(keys)):
            _fold_step(first, query, times, keys[step], offsets[step])
            _score_network(scores, step, 0, wide, first, layers, scratch, VECTORS)
            _score_network(scores, step, split, narrow, first, layers, scratch, 1)
        if softmax:
            _softmax(scores, len(keys))
        return scores

    layers = types.UniTuple(types.Tuple((types.float32[:, :, ::1], types.float32[::1], types.float64)), depth)
    inputs = floats(2), floats(2), floats(2), types.boolean
    return compile_kernel(network, *inputs, floats(3), floats(3), types.float64, layers)


@subroutine
def _padded_scores(steps: int, candidates: int) -> Floats:
    return aligned_zeros(1, steps, (candidates + LANES - 1) // LANES * LANES)[0]


@inner_loop
def _score_bilinear(scores: Floats, column: int, tiles: Floats, keys: Floats, vectors: int) -> None:
    """Fill scores [T, C] from `column` on, for tiles [n, D, lanes] and panels of keys [T / ROWS, D, ROWS]."""
    for tile in range(len(tiles)):
        for panel in range(len(keys)):
            block = product(zeros(ROWS, vectors), keys[panel], tiles[tile])
            store(scores, panel * ROWS, column + tile * vectors * LANES, block)


@inner_loop
def _fold_step(first: Packed, query: Floats, times: Floats, key: Floats, offset: Floats) -> None:
    """Write the first layer as it is for one step, a plain function of the candidate."""
    weights, bias, _ = first
    for panel in range(len(weights)):
        for k in range(len(key)):
            for row in range(ROWS):
                weights[panel, k, row] = query[panel, k, row] + times[panel, k, row] * key[k]
    for unit in range(len(offset)):
        bias[unit] = offset[unit]


@inner_loop
def _score_network(
    scores: Floats,
    step: int,
    column: int,
    tiles: Floats,
    first: Packed,
    layers: tuple[Packed, ...],
    scratch: Floats,
    vectors: int,
) -> None:
    """Fill `scores[step]` from `column` on, for tiles [n, D, lanes]. Layers take turns in scratch's halves."""
    for tile in range(len(tiles)):
        _dense(scratch[0], first, tiles[tile], vectors)
        last = len(layers) - 1
        for index in range(last):
            _dense(scratch[1 - index % 2], layers[index], scratch[index % 2], vectors)
        weights, bias, _ = layers[last]
        score = product(spread(bias, 0, 1, vectors), weights[0], scratch[last % 2])
        store(scores, step, column + tile * vectors * LANES, score)


@inner_loop
def _dense(outputs: Floats, layer: Packed, inputs: Floats, vectors: int) -> None:
    """One layer, from a tile of inputs [in, lanes] to outputs [out, lanes]."""
    weights, bias, slope = layer
    for panel in range(len(weights)):
        block = product(spread(bias, panel * ROWS, ROWS, vectors), weights[panel], inputs)
        store(outputs, panel * ROWS, 0, leaky(block, slope))


@inner_loop
def _softmax(scores: Floats, steps: int) -> None:
    """Normalise each column of scores [T or more, C] over its first `steps` rows, in place."""
    for column in range(0, scores.shape[1], LANES):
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
