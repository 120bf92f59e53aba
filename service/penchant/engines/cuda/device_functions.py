"""What both kernels use. Constants are float32, because a Python float would turn a sum into float64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.core import config

from penchant.engines.cuda.plan import ENTRY, Entry

# numba-cuda 0.30 looks this name up when it first compiles, and NumPy 2.5 has dropped it.
vars(np).setdefault("row_stack", np.vstack)

Array = Any  # on the device
Function = Callable[..., Any]

# Weights, entries, inbox and outbox. Pointers, because an array tests every index for being negative, which
# takes more instructions than the arithmetic.
SIGNATURE = "void(CPointer(float32), CPointer(uint32), CPointer(float32), CPointer(float32))"
ALIGNMENT = None if config.ENABLE_CUDASIM else 16  # lets one load fetch four shared floats
ZERO, ONE, LOWEST = np.float32(0), np.float32(1), np.float32(-np.inf)

# Inlined by Numba, which otherwise needs a GPU at hand to compile a call.
device_function = cuda.jit(device=True, inline="always")


def argument(array: Array) -> Array:
    """What a kernel takes for a device array. The simulator has no pointers, and checks bounds instead."""
    return array if config.ENABLE_CUDASIM else array.__cuda_array_interface__["data"][0]


@device_function
def entry_of(entries: Array, job: int) -> Entry:
    """Widened, because Numba takes the sum of an unsigned and a signed integer for a float."""
    at = job * ENTRY
    wide: Any = np.int64
    return Entry(
        wide(entries[at]),
        wide(entries[at + 1]),
        wide(entries[at + 2]),
        wide(entries[at + 3]),
        wide(entries[at + 4]),
        wide(entries[at + 5]),
        wide(entries[at + 6]),
        wide(entries[at + 7]),
        wide(entries[at + 8]),
        wide(entries[at + 9]),
    )


@device_function
def leaky(x: Any, slope: Any) -> Any:
    return x * slope if x < ZERO else x


@device_function
def sigmoid(x: Any) -> Any:
    return ONE / (ONE + math.exp(-x))
