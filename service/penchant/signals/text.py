"""How like a candidate's text is to those of the user's events."""

import numpy as np
from numba import types

from penchant.system.compiling import compile_kernel

NEWEST_COMPARED = 128  # events. Each is compared with every candidate, so this bounds the cost


def _measure_text(signals: np.ndarray, candidates: np.ndarray, history: np.ndarray) -> None:
    """Fill signals [C, 2] with two cosines: with the mean of the history, and with the closest of it.

    candidates: [C, D]; history: [T, D]. Each row has length 1, or 0 for a blank text.
    """
    signals[:] = np.nan
    mean = history.sum(0)
    length = np.sqrt((mean * mean).sum())
    if not length:
        return
    newest = history[(history * history).sum(1) > 0][-NEWEST_COMPARED:].T.copy()
    cosines = np.empty(newest.shape[1], np.float32)
    for at in range(len(candidates)):
        cosines[:] = 0
        product = square = np.float32(0)
        for axis in range(len(mean)):
            value = candidates[at, axis]
            product += value * mean[axis]
            square += value * value
            for step in range(len(cosines)):
                cosines[step] += value * newest[axis, step]
        if square:
            signals[at, 0], signals[at, 1] = product / length, cosines.max()


_MATRIX = types.float32[:, ::1]
measure_text = compile_kernel(_measure_text, types.float32[:, :], _MATRIX, _MATRIX, reorder_sums=True)
