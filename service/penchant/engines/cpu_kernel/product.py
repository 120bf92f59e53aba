"""The kernel's one matrix product."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from penchant.engines.cpu_kernel.vectors import (
    FLOATS,
    INTEGERS,
    Definition,
    Memory,
    multiply_add,
    multiply_add_pairs,
)


@intrinsic
def product(_: Any, total: Any, panel: Any, tile: Any, scale: Any) -> Definition:
    """The block `total + panel.T @ tile`, for a panel [K, rows or more] and a tile [K or more, lanes].

    The sums stay in registers throughout. Each number of the panel is read once for all of the tile's
    vectors, and each of the tile once for all of the panel's rows, so the multipliers never wait for memory.

    `scale` is None for floats. Otherwise both hold pairs of 16-bit integers, and it multiplies their product.
    """
    exact = scale == types.none
    assert panel.dtype == (types.float32 if exact else types.int16)
    instruction = multiply_add if exact else multiply_add_pairs

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        sums = cgutils.alloca_once_value(builder, values[0] if exact else context.get_constant_null(total))
        weights, inputs = (
            Memory(context, builder, panel, values[1]),
            Memory(context, builder, tile, values[2]),
        )
        with cgutils.for_range(builder, weights.shape[0]) as k:
            start = [k.index, cgutils.intp_t(0)]
            vectors = inputs.read(start, total.vectors)
            old = iter(cgutils.unpack_tuple(builder, builder.load(sums)))
            new = [
                instruction(builder, weight, vector, next(old))
                for weight in weights.splats(start, total.rows)
                for vector in vectors
            ]
            builder.store(cgutils.pack_array(builder, new), sums)
            end_of_loop = builder.block
        _forbid_unrolling(end_of_loop.terminator)
        if exact:
            return builder.load(sums)
        found, addends, scales = (
            cgutils.unpack_tuple(builder, block) for block in (builder.load(sums), values[0], values[3])
        )
        floats = [builder.sitofp(builder.bitcast(vector, INTEGERS), FLOATS) for vector in found]
        cells = zip(floats, scales * total.rows, addends, strict=True)
        return cgutils.pack_array(builder, [multiply_add(builder, *cell) for cell in cells])

    return total(total, panel, tile, scale), emit


def _forbid_unrolling(branch: ir.Instruction) -> None:
    """Unrolled, two rounds of the loop get interleaved, and with 16 registers the sums spill to memory."""
    module = branch.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)  # a loop's metadata names itself first
    branch.set_metadata("llvm.loop", loop)
