"""The gated cell: its weights in the order that they are read, and its formulas on blocks."""

import numpy as np
from numpy.typing import NDArray

from penchant.engines.cpu_kernel.activations import SIGMOID_SCALE, TANH_SCALE, sigmoid, tanh
from penchant.engines.cpu_kernel.blocks import Block, fma, load, part, store
from penchant.engines.cpu_kernel.layout import aligned_empty
from penchant.engines.cpu_kernel.precision import Panels, pack_panels
from penchant.engines.weights import EvolutionWeights, Floats
from penchant.system.compiling import inline

AUGRU, AGRU, AIGRU = range(3)
VARIANTS = {"augru": AUGRU, "agru": AGRU, "aigru": AIGRU}

_R, _U, _N = range(3)
GATES = {AUGRU: (_R, _U, _N), AGRU: (_R, _N), AIGRU: (_R, _U, _N)}

# The order of the rows and their scales, then in that order: the hidden weights' panels, the weight that
# a 1 in them stands for, and both biases.
Cell = tuple[NDArray[np.intp], Floats, Panels, float, Floats, Floats]


def pack_cell(weights: EvolutionWeights, units: int, fast: bool) -> Cell:
    """Give each panel every gate of `units` units, and fold in the scales that the activations expect."""
    width = weights.hidden_weight.shape[1]
    gates = GATES[VARIANTS[weights.variant]]
    order = np.array(
        [
            gate * width + min(unit, width - 1)  # the last panel is filled up with repeats, never read
            for first in range(0, width, units)
            for gate in gates
            for unit in range(first, first + units)
        ]
    )
    scale = np.where(order // width == _N, TANH_SCALE, SIGMOID_SCALE).astype(np.float32)
    panels = pack_panels(weights.hidden_weight[order] * scale[:, None], len(gates) * units, fast)
    return order, scale, *panels, weights.hidden_bias[order] * scale, weights.input_bias[order] * scale


@inline
def input_terms(drive: Floats, cell: Cell, variant: int) -> Floats:
    """Drive [T, 3H] in the cell's order and scale. AIGRU adds its bias later, after attention."""
    order, scale, _, _, _, bias = cell
    terms = aligned_empty((len(drive), len(order)))
    for step in range(len(drive)):
        for row in range(len(order)):
            terms[step, row] = drive[step, order[row]] * scale[row]
            if variant != AIGRU:
                terms[step, row] += bias[row]
    return terms


@inline
def open_gates(scratch: Floats, panel: int, inputs: Block, hidden: Block, variant: int, rows: int) -> None:
    """Apply the reset gate to a panel's sums, `rows` rows a gate, and leave the rest for `update_state`.

    Scratch starts with three matrices of one shape: the state, and what goes into u and into n.
    """
    r = sigmoid(part(inputs + hidden, _R, rows))
    store(scratch[_N], panel * rows, 0, fma(r, part(hidden, -1, rows), part(inputs, -1, rows)))
    if variant != AGRU:
        store(scratch[_U], panel * rows, 0, part(inputs + hidden, _U, rows))


@inline
def update_state(scratch: Floats, a: Block, variant: int, vectors: int) -> None:
    """Finish a step, once all panels have read the old state. Two rows at a time hide the latencies."""
    state = scratch[0]
    for row in range(0, len(state), 2):
        old = load(state, row, 0, 2, vectors)
        change = tanh(load(scratch[_N], row, 0, 2, vectors)) - old
        if variant == AGRU:
            new = fma(a, change, old)
        else:
            u = sigmoid(load(scratch[_U], row, 0, 2, vectors))
            new = fma(u if variant == AIGRU else a * u, change, old)
        store(state, row, 0, new)
