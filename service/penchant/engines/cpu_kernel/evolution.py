"""Evolution: the gated recurrence that turns a history into each candidate's interest."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import typeof, types

from penchant.engines.cpu_kernel.blocks import fma, load, spread, store, zeros
from penchant.engines.cpu_kernel.cell import (
    AIGRU,
    GATES,
    VARIANTS,
    Cell,
    input_terms,
    open_gates,
    pack_cell,
    update_state,
)
from penchant.engines.cpu_kernel.compiler import LANES, MATRIX, REGISTERS, subroutine
from penchant.engines.cpu_kernel.layout import DEPTH_STEP, aligned_zeros, copy, in_wide_tiles, round_up
from penchant.engines.cpu_kernel.precision import operand
from penchant.engines.cpu_kernel.product import product
from penchant.engines.weights import EvolutionWeights, Floats
from penchant.system.compiling import compile_kernel

# The block of sums: every gate of this many units, by this many vectors of candidates.
UNITS, VECTORS = (4, 2) if REGISTERS == 32 else (2, 2)
TILE = VECTORS * LANES

# So few candidates leave most lanes empty. Above this state width, the waste is worth a second kernel.
FEW_CANDIDATES, MODEST_WIDTH = 4, 64

_ARRAYS = types.float32[:, ::1], MATRIX, MATRIX  # interest, drive, attention


class EvolutionKernel:
    """Runs the recurrence for each candidate. One instance serves any number of threads."""

    def __init__(self, weights: EvolutionWeights, fast: bool = False) -> None:
        self._width = weights.hidden_weight.shape[1]
        variant = VARIANTS[weights.variant]
        cell = pack_cell(weights, UNITS, fast)
        self._for_many = self._for_few = _compile_tiled(variant, typeof(cell)), cell
        if self._width > MODEST_WIDTH and not fast:  # it has no integer form, and would round differently
            self._for_few = _compile_one_by_one(variant, typeof(cell)), pack_cell(weights, TILE, False)

    def __call__(self, drive: Floats, attention: Floats) -> Floats:
        """The last state [C, H], from drive [T, 3H] and attention [T, C]."""
        steps, candidates = attention.shape
        if drive.shape != (steps, 3 * self._width):  # the compiled code checks no bounds
            raise ValueError(f"Drive is {drive.shape}, but must be [T, 3H] = {steps, 3 * self._width}.")
        kernel, cell = self._for_few if candidates <= FEW_CANDIDATES else self._for_many
        interest = np.empty((candidates, self._width), np.float32)
        kernel(interest, drive, attention, cell)
        return interest


@cache
def _compile_tiled(variant: int, cell_type: types.Type) -> Callable[..., None]:
    rows = len(GATES[variant]) * UNITS

    def tiled(interest: Floats, drive: Floats, attention: Floats, cell: Cell) -> None:
        """Candidates in the lanes. A tile's state stays in the first-level cache through all steps."""
        steps, candidates = attention.shape
        terms = input_terms(drive, cell, variant)
        focus = aligned_zeros((steps, TILE))
        scratch = aligned_zeros((4, round_up(interest.shape[1], DEPTH_STEP), TILE))
        wide = in_wide_tiles(candidates, VECTORS)
        first = 0
        while first < candidates:
            count = min(TILE if first < wide else LANES, candidates - first)
            copy(focus, attention[:, first:], steps, count)
            if first < wide:
                _run_tile(scratch, focus, terms, cell, variant, rows, VECTORS)
            else:
                _run_tile(scratch, focus, terms, cell, variant, rows, 1)
            copy(interest[first:], scratch[0].T, count, interest.shape[1])
            first += count

    return compile_kernel(tiled, *_ARRAYS, cell_type, variant=variant)


@subroutine
def _run_tile(
    scratch: Floats, attention: Floats, terms: Floats, cell: Cell, variant: int, rows: int, vectors: int
) -> None:
    """Leave in `scratch[0]` the last state [H, lanes] of a tile, given its attention [T, lanes]."""
    _, _, panels, unit, hidden_bias, input_bias = cell
    state = scratch[0]
    for row in range(len(state)):
        store(state, row, 0, zeros(1, vectors))
    for step in range(len(terms)):
        a = load(attention, step, 0, 1, vectors)
        source, scale = operand(panels, unit, state, scratch[3], vectors)
        depth = panels.shape[1] if step else 0  # the first state is zero
        for panel in range(len(panels)):
            hidden = spread(hidden_bias, panel * rows, rows, vectors)
            hidden = product(hidden, panels[panel, :depth], source, scale)
            inputs = spread(terms[step], panel * rows, rows, vectors)
            if variant == AIGRU:
                inputs = fma(a, inputs, spread(input_bias, panel * rows, rows, vectors))
            open_gates(scratch, panel, inputs, hidden, variant, UNITS)
        update_state(scratch, a, variant, vectors)


@cache
def _compile_one_by_one(variant: int, cell_type: types.Type) -> Callable[..., None]:
    gates = len(GATES[variant])

    def one_by_one(interest: Floats, drive: Floats, attention: Floats, cell: Cell) -> None:
        """Units in the lanes, and a row for each gate. It rounds exactly as `tiled` does."""
        _, _, panels, _, hidden_bias, input_bias = cell
        count, width, _ = panels.shape
        weights = panels.reshape(count, width * gates, TILE)
        hidden_rows, input_rows = hidden_bias.reshape(-1, TILE), input_bias.reshape(-1, TILE)
        terms = input_terms(drive, cell, variant).reshape(len(drive), count * gates, TILE)
        for candidate in range(len(interest)):
            scratch = aligned_zeros((3, count + count % 2, TILE))
            state = scratch.reshape(1, -1)
            for step in range(len(terms)):
                a = zeros(1, VECTORS) + attention[step, candidate]
                for panel in range(count):
                    hidden = load(hidden_rows, panel * gates, 0, gates, VECTORS)
                    for k in range(width if step else 0):
                        hidden = fma(load(weights[panel], k * gates, 0, gates, VECTORS), state[0, k], hidden)
                    inputs = load(terms[step], panel * gates, 0, gates, VECTORS)
                    if variant == AIGRU:
                        inputs = fma(a, inputs, load(input_rows, panel * gates, 0, gates, VECTORS))
                    open_gates(scratch, panel, inputs, hidden, variant, 1)
                update_state(scratch, a, variant, VECTORS)
            copy(interest[candidate:], state, 1, width)

    return compile_kernel(one_by_one, *_ARRAYS, cell_type, variant=variant)
