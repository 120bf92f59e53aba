"""What the target CPU offers, and how the kernels' parts are compiled for it."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.extending import overload

from penchant.system.compiling import FEATURES, TRIPLE

Function = TypeVar("Function", bound=Callable[..., Any])

_HAS = set(FEATURES.split(","))

LANES = 16 if "+avx512f" in _HAS else 8 if "+avx" in _HAS else 4  # floats in a vector register
REGISTERS = 32 if "+avx512f" in _HAS or TRIPLE.startswith(("aarch64", "arm64")) else 16
INTEGER_PRODUCTS = "+avx512vnni" in _HAS or ("+avxvnni" in _HAS and LANES == 8)

# Any float32 matrix converts to this type, writable or not and whatever its strides, so it compiles once.
MATRIX = types.Array(types.float32, 2, "A", readonly=True)
CONTIGUOUS = MATRIX.copy(layout="C")  # for the large ones, so that loops along their rows are vectorised

SUBROUTINE: dict[str, Any] = {
    "jit_options": {"_nrt": False, "forceinline": True, "error_model": "numpy"},
    "strict": False,
    "prefer_literal": True,
}


def subroutine(function: Function) -> Function:
    """Let kernels call `function`, compiled once for each value of its constant arguments.

    It may not allocate, and in return its array views cost no atomic reference counts.
    """
    overload(function, **SUBROUTINE)(lambda *_: function)
    return function
