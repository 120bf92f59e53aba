"""How weights and candidates lie in memory, so that the product reads them in order."""

import math
from functools import reduce
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable
from numpy.typing import NDArray

from penchant.engines.cpu_kernel.compiler import LANES, MATRIX, subroutine
from penchant.engines.cpu_kernel.vectors import Definition
from penchant.engines.weights import Floats
from penchant.system.compiling import inline

_CACHE_LINE = 64  # bytes
DEPTH_STEP = 4  # a tile's inputs are rounded to integers this many at a time


def pack_weights(matrix: NDArray[Any], width: int, group: int = 1) -> Floats:
    """Cut [N, K] into strips of `width` rows and transpose each, in the order in which `product` reads.

    The result is [N / width, K / group, width * group], padded with zeros. With a `group` of 2, each row's
    neighbouring inputs stay side by side.
    """
    count, depth = matrix.shape
    whole = np.zeros((round_up(count, width), round_up(depth, DEPTH_STEP if group > 1 else 1)), np.float32)
    whole[:count, :depth] = matrix
    strips, groups = len(whole) // width, whole.shape[1] // group
    packed = aligned_zeros((strips, groups, width * group))
    packed[:] = whole.reshape(strips, width, groups, group).swapaxes(1, 2).reshape(packed.shape)
    return packed


@register_jitable
def pack(matrix: Floats, width: int, depth: int) -> Floats:
    """A request's [N, K] as tiles [N / width, depth, width], where `depth` is K or more."""
    strips = aligned_zeros(((len(matrix) + width - 1) // width, depth, width))
    for strip in range(len(strips)):
        rows = matrix[strip * width :][:width]
        for k in range(matrix.shape[1]):
            for lane in range(len(rows)):
                strips[strip, k, lane] = rows[lane, k]
    return strips


@subroutine
def copy(target: Floats, source: Floats, rows: int, columns: int) -> None:
    """Copy the corner of a matrix. Numba's slice assignment does the same, but is slow to compile."""
    for row in range(rows):
        for column in range(columns):
            target[row, column] = source[row, column]


@register_jitable(inline="always")
def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


@inline
def in_wide_tiles(candidates: int, vectors: int) -> int:
    """How many candidates go in tiles of `vectors` vectors. The rest go in tiles of one vector."""
    width = vectors * LANES
    return min(candidates, (candidates + LANES - 1) // width * width)


@intrinsic
def as_matrix(_: Any, array: Any) -> Definition:
    """The same array as the type `MATRIX`, so that the function that it goes to compiles once."""
    return MATRIX(MATRIX), lambda context, builder, _, values: impl_ret_borrowed(
        context, builder, MATRIX, *values
    )


def aligned_zeros(shape: tuple[int, ...]) -> Floats:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    roomy = np.zeros(size + _CACHE_LINE // 4, np.float32)
    return roomy[-roomy.ctypes.data % _CACHE_LINE // 4 :][:size].reshape(shape)


def aligned_empty(shape: tuple[int, ...]) -> Floats:
    """In compiled code, `aligned_zeros` without the cost of clearing them."""
    return aligned_zeros(shape)


def _define_allocation(function: Any, clear: bool) -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shape = cgutils.unpack_tuple(builder, values[0])
        itemsize = cgutils.intp_t(4)
        size, *strides = (reduce(builder.mul, shape[axis:], itemsize) for axis in range(len(shape) + 1))
        memory = context.nrt.meminfo_alloc_aligned(builder, size, _CACHE_LINE)
        data = context.nrt.meminfo_data(builder, memory)
        if clear:
            cgutils.memset(builder, data, size, 0)
        array = context.make_array(signature.return_type)(context, builder)
        data = builder.bitcast(data, array.data.type)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=memory
        )
        return array._getvalue()

    type_callable(function)(lambda _: lambda shape: types.Array(types.float32, len(shape), "C"))
    lower_builtin(function, types.BaseTuple)(emit)


_define_allocation(aligned_zeros, clear=True)
_define_allocation(aligned_empty, clear=False)
