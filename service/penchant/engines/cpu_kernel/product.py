"""The kernel's one matrix product, and the memory layout that it reads."""

import numpy as np

from penchant.engines.cpu_kernel.blocks import Block, add_outer
from penchant.engines.cpu_kernel.compiler import LANES, inner_loop, subroutine
from penchant.engines.weights import Floats

_CACHE_LINE = 16  # floats


@inner_loop
def product(total: Block, weights: Floats, inputs: Floats) -> Block:
    """`total + weights.T @ inputs`, for a panel of weights [K, rows] and a tile of inputs [K or more, lanes].

    The sums stay in registers throughout. Each weight is read once for all of the tile's vectors, and each
    input once for all of the panel's rows, so the multipliers never wait for memory.
    """
    for k in range(len(weights)):
        total = add_outer(total, weights, inputs, k)
    return total


@subroutine
def aligned_zeros(count: int, rows: int, columns: int) -> Floats:
    """Zeros [count, rows, columns] that start on a cache line, so that no vector straddles two."""
    size = count * rows * columns
    memory = np.zeros(size + _CACHE_LINE, np.float32)
    start = -(np.intp(memory.ctypes.data) // 4) % _CACHE_LINE
    return memory[start : start + size].reshape(count, rows, columns)


@subroutine
def pack(matrix: Floats, width: int) -> Floats:
    """Cut [N, K] into strips of `width` rows and transpose each: [N / width, K, width], padded with zeros.

    This makes panels of weights and tiles of candidates alike, in the order in which `product` reads them.
    """
    count, depth = matrix.shape
    strips = aligned_zeros((count + width - 1) // width, depth, width)
    for row in range(count):
        strip, lane = divmod(row, width)
        for k in range(depth):
            strips[strip, k, lane] = matrix[row, k]
    return strips


@subroutine
def in_wide_tiles(candidates: int, vectors: int) -> int:
    """How many candidates go in tiles of `vectors` vectors. The rest go in tiles of one vector."""
    width = vectors * LANES
    return min(candidates, (candidates + LANES - 1) // width * width)
