"""The first layer of the signals' network, which reads each signal as a learned curve."""

import numpy as np
from numba import types

from penchant.signals.units import AT
from penchant.system.compiling import compile_kernel


def _run_first_layer(
    signals: np.ndarray,
    trust: np.ndarray,
    first: np.ndarray,
    common: np.ndarray,
    grid: np.ndarray,
    curves: np.ndarray,
) -> None:
    """A signal adds a point on its curve, times its trust, and a missing one adds nothing.

    trust: [COUNT]; first: [C, F], each item's own share, which becomes the layer's output; common: [F];
    grid: [COUNT, 2], each curve's start and its knots a unit; curves: [COUNT, knots, F]
    """
    count, width = first.shape
    last, zero = np.float32(curves.shape[1] - 1), np.float32(0)
    sums = np.empty(width, np.float32)
    for at in range(-1 if count else 0, count):  # -1 takes the user's signals, once for all
        for unit in range(width):
            sums[unit] = common[unit] if at < 0 else common[unit] + first[at, unit]
        for signal in range(0 if at < 0 else AT.pair_shown, AT.pair_shown if at < 0 else len(curves)):
            value = signals[max(at, 0), signal]
            if value == value:
                curve = np.uint64(signal)
                place = min(max((value - grid[curve, 0]) * grid[curve, 1], zero), last)
                knot = min(np.uint64(place), np.uint64(last - 1))
                upper = trust[curve] * (place - np.float32(knot))
                lower = trust[curve] - upper
                for unit in range(width):  # by whole indices: Numba's slices would take most of the time
                    below, above = curves[curve, knot, unit], curves[curve, knot + np.uint64(1), unit]
                    sums[unit] += lower * below + upper * above
        if at < 0:
            common = sums.copy()
            continue
        for unit in range(width):
            first[at, unit] = max(sums[unit], zero)


_VECTOR, _MATRIX = types.float32[::1], types.float32[:, ::1]
first_layer = compile_kernel(
    _run_first_layer, _MATRIX, _VECTOR, _MATRIX, _VECTOR, _MATRIX, types.float32[:, :, ::1]
)
