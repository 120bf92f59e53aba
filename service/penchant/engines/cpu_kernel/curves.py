"""The first layer of the signals' network, which reads each signal as a learned curve."""

from typing import Any

import numpy as np
from numba import types

from penchant.engines.cpu_kernel.blocks import at_least, fma, load, store, zeros
from penchant.engines.cpu_kernel.compiler import CONTIGUOUS, LANES, subroutine
from penchant.engines.cpu_kernel.layout import aligned_zeros
from penchant.engines.weights import Floats
from penchant.system.compiling import compile_kernel

WIDTH = 64
VECTORS = WIDTH // LANES


class CurvesKernel:
    """A signal adds a point on its curve, times its trust, and a missing one adds nothing."""

    def __init__(self, grid: Floats, curves: Floats, shared: int) -> None:
        """grid: [S, 2], each curve's start and its knots a unit; curves: [S, knots, WIDTH].

        The first `shared` signals are the same for every candidate.
        """
        points = aligned_zeros((curves.shape[0] * curves.shape[1], WIDTH))
        points[:] = curves.reshape(points.shape)
        read = np.flatnonzero(grid[:, 1])  # training never saw the others
        self._weights = grid, points, read[read < shared], read[read >= shared]

    def __call__(self, signals: Floats, trust: Floats, first: Floats, common: Floats) -> None:
        """signals: [C, S]; trust: [S]; first: [C, WIDTH], each item's own share, becomes the output."""
        if len(first):
            _first_layer(signals, trust, first, common[None], *self._weights)


def _run_first_layer(
    signals: Floats,
    trust: Floats,
    first: Floats,
    common: Floats,
    grid: Floats,
    points: Floats,
    shared: np.ndarray,
    own: np.ndarray,
) -> None:
    of_user = load(common, 0, 0, 1, VECTORS) + _summed(signals, 0, shared, trust, grid, points)
    for at in range(len(first)):
        sums = load(first, at, 0, 1, VECTORS) + of_user + _summed(signals, at, own, trust, grid, points)
        store(first, at, 0, at_least(sums, 0))


@subroutine
def _summed(
    signals: Floats, at: int, read: np.ndarray, trust: Floats, grid: Floats, points: Floats
) -> Floats:
    knots = len(points) // len(grid)
    below, above, zero = zeros(1, VECTORS), zeros(1, VECTORS), np.float32(0)
    for index in range(len(read)):
        signal = np.uint64(read[index])
        value = signals[at, signal]
        if value == value:
            place: Any = min(max((value - grid[signal, 0]) * grid[signal, 1], zero), np.float32(knots - 1))
            knot: Any = min(np.int64(place), knots - 2)
            upper, row = trust[signal] * (place - np.float32(knot)), read[index] * knots + knot
            below = fma(load(points, row, 0, 1, VECTORS), trust[signal] - upper, below)
            above = fma(load(points, row + 1, 0, 1, VECTORS), upper, above)
    return below + above


_VECTOR, _MATRIX, _PLACES = types.float32[::1], types.float32[:, ::1], types.intp[::1]
_first_layer = compile_kernel(
    _run_first_layer, CONTIGUOUS, _VECTOR, _MATRIX, CONTIGUOUS, CONTIGUOUS, CONTIGUOUS, _PLACES, _PLACES
)
