"""The operands of a product: floats as they are, or for the fast precision rounded to 16-bit integers.

Each row of weights and each candidate's inputs are scaled to a length of at most `LENGTH`. So every number
fits 16 bits, every dot product fits 32, and no candidate's scale depends on another candidate.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from penchant.engines.cpu_kernel.blocks import (
    Block,
    at_least,
    fma,
    load,
    low_halves,
    part,
    sqrt,
    store,
    zeros,
)
from penchant.engines.cpu_kernel.compiler import SUBROUTINE
from penchant.engines.cpu_kernel.layout import DEPTH_STEP, pack_weights
from penchant.engines.weights import Floats

LENGTH = 32_000.0
TINY = 1e-15  # stands in for a length of zero
_ROUNDER = 1.5 * 2**23  # adding this rounds a float32, and leaves the integer in its low bits

Panels = NDArray[np.float32 | np.int16]


def longest_row(matrix: Floats) -> float:
    return max(float(np.linalg.norm(matrix, axis=1).max()), TINY)


def pack_panels(matrix: Floats, rows: int, fast: bool) -> tuple[Panels, float]:
    """Panels of `rows` rows for `product`, and the weight that a 1 among them stands for."""
    if not fast:
        return pack_weights(matrix, rows), 1.0
    unit = longest_row(matrix) / LENGTH
    return np.rint(pack_weights(matrix / unit, rows, 2)).astype(np.int16), unit


def operand(
    panels: Panels, unit: float, tile: Floats, spare: Floats, vectors: int
) -> tuple[Floats, Block | None]:
    """In compiled code, the `tile` and `scale` for a `product` with `panels`. It may write to `spare`."""
    raise NotImplementedError


def _as_it_is(panels: Panels, unit: float, tile: Floats, spare: Floats, vectors: int) -> Any:
    return tile, None


def _rounded(panels: Panels, unit: float, tile: Floats, spare: Floats, vectors: int) -> Any:
    depth = 2 * panels.shape[1]
    squares = zeros(DEPTH_STEP, vectors)
    for row in range(0, depth, DEPTH_STEP):
        inputs = load(tile, row, 0, DEPTH_STEP, vectors)
        squares = fma(inputs, inputs, squares)
    halves = part(squares, 0, 2) + part(squares, 1, 2)
    length = at_least(sqrt(part(halves, 0, 1) + part(halves, 1, 1)), TINY)
    gain = (zeros(1, vectors) + LENGTH) / length
    for row in range(0, depth, DEPTH_STEP):
        whole = fma(load(tile, row, 0, DEPTH_STEP, vectors), gain, _ROUNDER)
        store(spare, row // 2, 0, low_halves(part(whole, 0, 1), part(whole, 1, 1)))
        store(spare, row // 2 + 1, 0, low_halves(part(whole, 2, 1), part(whole, 3, 1)))
    return spare, length * (unit / LENGTH)


@overload(operand, **SUBROUTINE)
def _choose(panels: Any, *_: Any) -> Any:
    return _rounded if panels.dtype == types.int16 else _as_it_is
