"""The kernel's one matrix product."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from penchant.engines.cpu_kernel.vectors import Definition, Memory, multiply_add


@intrinsic
def product(_: Any, total: Any, panel: Any, tile: Any) -> Definition:
    """The block `total + panel.T @ tile`, for weights [K, rows or more] and inputs [K or more, lanes].

    The sums stay in registers throughout. Each weight is read once for all of the tile's vectors, and each
    input once for all of the panel's rows, so the multipliers do not wait for memory.
    """

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        sums = cgutils.alloca_once_value(builder, values[0])
        weights, inputs = (
            Memory(context, builder, panel, values[1]),
            Memory(context, builder, tile, values[2]),
        )
        with cgutils.for_range(builder, weights.shape[0]) as k:
            start = [k.index, cgutils.intp_t(0)]
            vectors = inputs.read(start, total.vectors)
            old = iter(cgutils.unpack_tuple(builder, builder.load(sums)))
            new = [
                multiply_add(builder, weight, vector, next(old))
                for weight in weights.splats(start, total.rows)
                for vector in vectors
            ]
            builder.store(cgutils.pack_array(builder, new), sums)
            end_of_loop = builder.block
        _forbid_unrolling(end_of_loop.terminator)
        return builder.load(sums)

    return total(total, panel, tile), emit


def _forbid_unrolling(branch: ir.Instruction) -> None:
    """Unrolled, two rounds of the loop get interleaved, and with 16 registers the sums spill to memory."""
    module = branch.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)  # a loop's metadata names itself first
    branch.set_metadata("llvm.loop", loop)
