"""What the target CPU offers, and how a kernel is compiled for it and cached."""

import hashlib
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba import types
from numba.core.registry import cpu_target
from numba.extending import overload

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_HAS = set(_FEATURES.split(","))

LANES = 16 if "+avx512f" in _HAS else 8 if "+avx" in _HAS else 4  # floats in a vector register
REGISTERS = 32 if "+avx512f" in _HAS or _TRIPLE.startswith(("aarch64", "arm64")) else 16

# Any float32 matrix converts to this type, writable or not and whatever its strides, so it compiles once.
MATRIX = types.Array(types.float32, 2, "A", readonly=True)

# Fast-math stays off everywhere: it would optimise away the exponential's rounding trick.
inline = numba.njit(inline="always")


def subroutine(function: Function) -> Function:
    """Let kernels call `function`, compiled once for each value of its constant arguments.

    It may not allocate, and in return its array views cost no atomic reference counts.
    """
    options = {"_nrt": False, "forceinline": True, "error_model": "numpy"}
    overload(function, jit_options=options, strict=False, prefer_literal=True)(lambda *_: function)
    return function


def compile_kernel(function: Any, *arguments: types.Type, variant: int = 0) -> Callable[..., Any]:
    """Compile `function` for exactly these argument types, or load it from Numba's cache.

    Numba's own cache key misses the files that a function calls into and the bounds-check setting, and
    its writers race when two keys share an index file. So each build is named for all that shapes it.
    """
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    build = (sources, arguments, variant, _CPU, _FEATURES, numba.__version__, numba.config.BOUNDSCHECK)
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(build).encode()).hexdigest()[:16]}"
    try:
        return numba.njit(arguments, nogil=True, cache=True)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        logger.warning(
            "Compiling the CPU kernel without its cache (%s). "
            "Set NUMBA_CACHE_DIR to an empty, writable folder for faster starts.",
            error,
        )
        return numba.njit(arguments, nogil=True)(function)
