"""One vector against many rows of a live table. NumPy would first copy the rows, which takes longer."""

import numpy as np
from numba import types

from penchant.compiling import compile_kernel


def _add_products(
    sums: np.ndarray,
    rows: np.ndarray,
    vector: np.ndarray,
    base: np.ndarray,
    overlay: np.ndarray,
    slots: np.ndarray,
) -> None:
    """sums, rows: [C]; vector: [D]; the rest is `LiveTable.parts()`"""
    for at in range(len(rows)):
        row, total = rows[at], np.float32(0)
        slot = slots[row] if row < len(slots) else 0
        # A writer may have moved on to a larger overlay since the parts were taken.
        if 0 < slot < len(overlay):
            for unit in range(len(vector)):
                total += overlay[slot, unit] * vector[unit]
        else:
            row = min(row, len(base) - 1)
            for unit in range(len(vector)):
                total += base[row, unit] * vector[unit]
        sums[at] += total


_TABLE = types.Array(types.float32, 2, "C", readonly=True)
add_products = compile_kernel(
    _add_products,
    types.float32[::1],
    types.intp[::1],
    types.float32[::1],
    _TABLE,
    _TABLE,
    types.intp[::1],
    reorder_sums=True,
)
