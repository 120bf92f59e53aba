"""Compiling a function with Numba, through a cache that releases and machines can share."""

import ast
import hashlib
import logging
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.registry import cpu_target

from penchant.system.prebuilt import use_prebuilt_kernels

logger = logging.getLogger(__name__)

PACKAGES = Path(__file__).parents[2]  # the folder that holds `penchant`
use_prebuilt_kernels()
TRIPLE, CPU, FEATURES = cpu_target.target_context.codegen().magic_tuple()

# Fast-math is off unless a kernel asks: it would optimise away the exponential's rounding trick.
inline = numba.njit(inline="always")


def compile_kernel(
    function: Any, *arguments: types.Type, variant: int = 0, reorder_sums: bool = False
) -> Callable[..., Any]:
    """Compile `function` for exactly these argument types, or load it from Numba's cache.

    Numba's own cache key misses the files that a function calls into and the bounds-check setting, and
    its writers race when two keys share an index file. So each build is named for all that shapes it.
    """
    sources = [path.read_bytes() for path in sorted(sources_of(Path(function.__code__.co_filename)))]
    build = (sources, arguments, variant, CPU, FEATURES, numba.__version__, numba.config.BOUNDSCHECK)
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(repr(build).encode()).hexdigest()[:16]}"
    options = {"nogil": True, "fastmath": {"reassoc", "contract"} if reorder_sums else False}
    try:
        return numba.njit(arguments, cache=True, **options)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        logger.warning(
            "Compiling the CPU kernel without its cache (%s). "
            "Set NUMBA_CACHE_DIR to an empty, writable folder for faster starts.",
            error,
        )
        return numba.njit(arguments, **options)(function)


@cache
def sources_of(file: Path) -> frozenset[Path]:
    """The file and those of Penchant's that it imports, directly or not: all that its kernels can reach."""
    imported = set()
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("penchant"):
            parent = PACKAGES.joinpath(*(statement.module or "").split("."))
            for name in statement.names:
                places = parent / f"{name.name}.py", parent.with_suffix(".py"), parent / "__init__.py"
                imported.add(next(filter(Path.exists, places)))
    return frozenset({file}).union(*map(sources_of, imported))
