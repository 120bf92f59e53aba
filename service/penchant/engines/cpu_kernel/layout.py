"""How weights and candidates lie in memory, so that the product reads them in order."""

from functools import reduce
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, register_jitable, type_callable

from penchant.compiling import inline
from penchant.engines.cpu_kernel.compiler import LANES
from penchant.engines.weights import Floats

_CACHE_LINE = 64  # bytes


@register_jitable
def pack(matrix: Floats, width: int) -> Floats:
    """Cut [N, K] into strips of `width` rows and transpose each: [N / width, K, width], padded with zeros.

    This makes panels of weights and tiles of candidates alike, in the order in which `product` reads them.
    """
    count, depth = matrix.shape
    strips = aligned_zeros(((count + width - 1) // width, depth, width))
    for strip in range(len(strips)):
        rows = matrix[strip * width :][:width]
        for k in range(depth):
            for lane in range(len(rows)):
                strips[strip, k, lane] = rows[lane, k]
    return strips


@inline
def in_wide_tiles(candidates: int, vectors: int) -> int:
    """How many candidates go in tiles of `vectors` vectors. The rest go in tiles of one vector."""
    width = vectors * LANES
    return min(candidates, (candidates + LANES - 1) // width * width)


def aligned_zeros(shape: tuple[int, ...]) -> Floats:
    """Zeros that, in compiled code, start on a cache line, so that no vector straddles two."""
    return np.zeros(shape, np.float32)


@type_callable(aligned_zeros)
def _type_aligned_zeros(_: Any) -> Any:
    return lambda shape: types.Array(types.float32, len(shape), "C")


@lower_builtin(aligned_zeros, types.UniTuple)
def _emit_aligned_zeros(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    shape = cgutils.unpack_tuple(builder, values[0])
    itemsize = cgutils.intp_t(4)
    size, *strides = (reduce(builder.mul, shape[axis:], itemsize) for axis in range(len(shape) + 1))
    memory = context.nrt.meminfo_alloc_aligned(builder, size, _CACHE_LINE)
    data = context.nrt.meminfo_data(builder, memory)
    cgutils.memset(builder, data, size, 0)
    array = context.make_array(signature.return_type)(context, builder)
    data = builder.bitcast(data, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=memory)
    return array._getvalue()
