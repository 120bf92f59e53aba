"""Evolution: the gated recurrence that turns a history into each candidate's interest."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from penchant.engines.cpu_kernel.activations import SIGMOID_SCALE, TANH_SCALE, sigmoid, tanh
from penchant.engines.cpu_kernel.blocks import fma, load, part, spread, store
from penchant.engines.cpu_kernel.compiler import (
    LANES,
    REGISTERS,
    compile_kernel,
    floats,
    inner_loop,
    subroutine,
)
from penchant.engines.cpu_kernel.product import aligned_zeros, in_wide_tiles, pack, product
from penchant.engines.weights import EvolutionWeights, Floats

# The block of sums holds every gate of a few units, so that they are finished without leaving the registers.
UNITS, VECTORS = (4, 2) if REGISTERS == 32 else (2, 2)

# The gates' order in the weights as given.
R, U, N = range(3)
SCALES = np.array([SIGMOID_SCALE, SIGMOID_SCALE, TANH_SCALE])


class Evolution:
    """Runs the recurrence for each candidate. One instance serves any number of threads."""

    def __init__(self, weights: EvolutionWeights) -> None:
        self._width = width = weights.hidden_weight.shape[1]
        gates = [R, N] if weights.variant == "agru" else [R, U, N]

        def panels(matrix: Floats) -> Floats:
            """[3H, K] as [H / UNITS, K, gates * UNITS], scaled for the activations."""
            by_gate = matrix.reshape(3, width, -1) * SCALES[:, None, None]
            return np.concatenate([pack(by_gate[gate], UNITS) for gate in gates], axis=2)

        input_bias = (weights.input_bias.reshape(3, width) * SCALES[:, None]).astype(np.float32)
        self._weights = panels(weights.hidden_weight), panels(weights.hidden_bias).ravel(), input_bias
        self._kernel = _compile(weights.variant)

    def __call__(self, drive: Floats, attention: Floats) -> Floats:
        """The last state [C, H], from drive [T, 3H] and attention [T, C]."""
        steps, candidates = attention.shape
        # The compiled code checks no bounds.
        if drive.shape != (steps, 3 * self._width):
            raise ValueError(f"Drive is {drive.shape}, but must be [T, 3H] = {steps, 3 * self._width}.")
        interest = np.empty((candidates, self._width), np.float32)
        self._kernel(interest, np.ascontiguousarray(drive), attention, *self._weights)
        return interest


@cache
def _compile(variant: str) -> Callable[..., None]:
    rows = (2 if variant == "agru" else 3) * UNITS
    scales_input, has_update_gate = variant == "aigru", variant != "agru"

    def evolve(
        interest: Floats, drive: Floats, attention: Floats, weights: Floats, bias: Floats, input_bias: Floats
    ) -> None:
        steps, candidates = attention.shape
        units = len(weights) * UNITS
        terms = _input_terms(drive, input_bias, units, scales_input)
        cell = weights, bias, terms
        wide = in_wide_tiles(candidates, VECTORS)
        _evolve(interest[:wide], attention[:, :wide], cell, scales_input, has_update_gate, rows, VECTORS)
        _evolve(interest[wide:], attention[:, wide:], cell, scales_input, has_update_gate, rows, 1)

    inputs = types.float32[:, ::1], floats(2), floats(2, "A")
    return compile_kernel(evolve, *inputs, floats(3), floats(1), floats(2), variant=variant)


@subroutine
def _input_terms(drive, input_bias, units, scales_input):
    steps, width = len(drive), input_bias.shape[1]
    terms = aligned_zeros(steps + 1, 3, units)
    for gate in range(3):
        scale = np.float32(SCALES[gate])
        for unit in range(width):
            terms[steps, gate, unit] = input_bias[gate, unit]
        for step in range(steps):
            for unit in range(width):
                terms[step, gate, unit] = drive[step, gate * width + unit] * scale + (
                    np.float32(0) if scales_input else input_bias[gate, unit]
                )
    return terms


@subroutine
def _evolve(interest, attention, cell, scales_input, has_update_gate, rows, vectors):
    steps, candidates = attention.shape
    lanes = vectors * LANES
    states = aligned_zeros(2, len(cell[0]) * UNITS, lanes)
    focus = aligned_zeros(1, steps, lanes)[0]
    for first in range(0, candidates, lanes):
        count = min(lanes, candidates - first)
        for step in range(steps):
            for lane in range(count):
                focus[step, lane] = attention[step, first + lane]
        states[0] = 0
        _run(states, focus, cell, scales_input, has_update_gate, rows, vectors)
        for lane in range(count):
            for unit in range(interest.shape[1]):
                interest[first + lane, unit] = states[steps % 2, unit, lane]


@inner_loop
def _run(states, focus, cell, scales_input, has_update_gate, rows, vectors):
    weights, bias, terms = cell
    for step in range(len(focus)):
        old, new = states[step % 2], states[1 - step % 2]
        for panel in range(len(weights)):
            unit = panel * UNITS
            hidden = product(spread(bias, panel * rows, rows, vectors), weights[panel], old)
            a = load(focus, step, 0, 1, vectors)
            r = spread(terms[step, R], unit, UNITS, vectors)
            u = spread(terms[step, U], unit, UNITS, vectors)
            n = spread(terms[step, N], unit, UNITS, vectors)
            if scales_input:
                r = fma(a, r, spread(terms[-1, R], unit, UNITS, vectors))
                u = fma(a, u, spread(terms[-1, U], unit, UNITS, vectors))
                n = fma(a, n, spread(terms[-1, N], unit, UNITS, vectors))
            r = sigmoid(r + part(hidden, 0, UNITS))
            u = sigmoid(u + part(hidden, 1, UNITS))
            n = tanh(fma(r, part(hidden, -1, UNITS), n))
            state = load(old, unit, 0, UNITS, vectors)
            if scales_input:
                state = fma(u, n - state, state)
            elif has_update_gate:
                state = fma(u * a, n - state, state)
            else:
                state = fma(a, n - state, state)
            store(new, unit, 0, state)
