"""One vector against many rows of a live table. NumPy would first copy the rows, which takes longer."""

import numpy as np
from numba import types

from penchant.compiling import compile_kernel


def _add_products(
    sums: np.ndarray,
    rows: np.ndarray,
    vector: np.ndarray,
    unit: bool,
    base: np.ndarray,
    overlay: np.ndarray,
    slots: np.ndarray,
) -> None:
    """sums, rows: [C]; vector: [D]; the rest is `LiveTable.parts()`. With `unit`, rows count at length 1."""
    for at in range(len(rows)):
        row, total, square = rows[at], np.float32(0), np.float32(0)
        slot = slots[row] if row < len(slots) else 0
        # A writer may have moved on to a larger overlay since the parts were taken.
        if 0 < slot < len(overlay):
            for place in range(len(vector)):
                total += overlay[slot, place] * vector[place]
                square += overlay[slot, place] * overlay[slot, place]
        else:
            row = min(row, len(base) - 1)
            for place in range(len(vector)):
                total += base[row, place] * vector[place]
                square += base[row, place] * base[row, place]
        sums[at] += total / np.sqrt(square) if unit and square else total


_TABLE = types.Array(types.float32, 2, "C", readonly=True)
_VECTOR, _ROWS = types.float32[::1], types.intp[::1]
add_products = compile_kernel(
    _add_products, _VECTOR, _ROWS, _VECTOR, types.boolean, _TABLE, _TABLE, _ROWS, reorder_sums=True
)
