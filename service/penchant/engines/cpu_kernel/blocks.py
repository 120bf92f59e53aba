"""A Numba type for a small matrix that lives in vector registers.

A block's arithmetic is elementwise and broadcasts like NumPy's, over scalars and single rows. Its shape is
part of its type, so every operation unrolls into plain vector instructions, and `rows` and `vectors` must
be constants.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from penchant.engines.cpu_kernel.compiler import LANES
from penchant.engines.cpu_kernel.vectors import (
    FLOATS,
    INTEGERS,
    Definition,
    Memory,
    call,
    multiply_add,
    splat,
)


class Block(types.Type):
    """`rows` by `vectors * LANES` floats."""

    def __init__(self, rows: int, vectors: int) -> None:
        self.rows, self.vectors = rows, vectors
        self.registers = rows * vectors
        super().__init__(f"Block{rows}x{vectors}")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(FLOATS, block.registers))


def _row_starts(builder: Any, row: ir.Value, column: ir.Value, block: Block) -> list[list[ir.Value]]:
    return [[builder.add(row, row.type(offset)), column] for offset in range(block.rows)]


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, row: Any, column: Any, rows: Any, vectors: Any) -> Definition:
    """The block of a matrix whose corner is at `array[row, column]`."""
    block = Block(rows.literal_value, vectors.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        memory = Memory(context, builder, array, values[0])
        starts = _row_starts(builder, values[1], values[2], block)
        cells = [cell for start in starts for cell in memory.read(start, block.vectors)]
        return cgutils.pack_array(builder, cells)

    return block(array, types.intp, types.intp, rows, vectors), emit


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, block: Any) -> Definition:
    """Write a block into a matrix, with its corner at `array[row, column]`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        memory = Memory(context, builder, array, values[0])
        cells = iter(cgutils.unpack_tuple(builder, values[3]))
        for start in _row_starts(builder, values[1], values[2], block):
            memory.write(start, [next(cells) for _ in range(block.vectors)])

    return types.none(array, types.intp, types.intp, block), emit


@intrinsic(prefer_literal=True)
def spread(_: Any, array: Any, start: Any, rows: Any, vectors: Any) -> Definition:
    """A block whose row i holds `array[start + i]` in every lane."""
    block = Block(rows.literal_value, vectors.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        splats = Memory(context, builder, array, values[0]).splats([values[1]], block.rows)
        return cgutils.pack_array(builder, [cell for cell in splats for _ in range(block.vectors)])

    return block(array, types.intp, rows, vectors), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, rows: Any, vectors: Any) -> Definition:
    block = Block(rows.literal_value, vectors.literal_value)
    return block(rows, vectors), lambda context, *_: context.get_constant_null(block)


@intrinsic(prefer_literal=True)
def part(_: Any, block: Any, index: Any, rows: Any) -> Definition:
    """Part `index` of a block that is cut into parts of `rows` rows. -1 is the last."""
    piece = Block(rows.literal_value, block.vectors)

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(
            builder, vectors[index.literal_value * piece.registers :][: piece.registers]
        )

    return piece(block, index, rows), emit


def _elementwise(instruction: Callable[..., ir.Value], *operands: Any) -> Definition:
    """Apply `instruction` to each vector of some blocks, repeating scalars and single rows."""
    block = max((kind for kind in operands if isinstance(kind, Block)), key=lambda kind: kind.rows)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        columns = []
        for kind, value in zip(operands, values, strict=True):
            if isinstance(kind, Block):
                assert kind.vectors == block.vectors and kind.rows in (1, block.rows)
                vectors = cgutils.unpack_tuple(builder, value)
            else:
                vectors = [splat(builder, context.cast(builder, value, kind, types.float32))]
            columns.append(vectors * (block.registers // len(vectors)))
        return cgutils.pack_array(
            builder, [instruction(builder, *cell) for cell in zip(*columns, strict=True)]
        )

    return block(*operands), emit


def _define_operator(function: Callable[..., Any], instruction: Callable[..., ir.Value]) -> None:
    def result(left: Any, right: Any) -> Block | None:
        return _elementwise(instruction, left, right)[0].return_type if isinstance(left, Block) else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _elementwise(instruction, *signature.args)[1](context, builder, signature, values)

    type_callable(function)(lambda _: result)
    lower_builtin(function, Block, types.Any)(emit)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Definition:
    """`left * right + addend`, in one instruction where the CPU has it."""
    return _elementwise(multiply_add, left, right, addend)


@intrinsic
def at_least(_: Any, block: Any, bound: Any) -> Definition:
    """The maximum. Like `at_most`, it passes a NaN in `block` on, so that a fault stays visible."""
    return _elementwise(lambda b, x, low: b.select(b.fcmp_ordered("<", x, low), low, x), block, bound)


@intrinsic
def at_most(_: Any, block: Any, bound: Any) -> Definition:
    return _elementwise(lambda b, x, high: b.select(b.fcmp_ordered(">", x, high), high, x), block, bound)


@intrinsic
def low_bits_as_exponent(_: Any, block: Any) -> Definition:
    """Shift each float's lowest bits up into its exponent, which leaves a power of two."""
    return _elementwise(lambda b, x: b.bitcast(b.shl(b.bitcast(x, INTEGERS), INTEGERS(23)), FLOATS), block)


@intrinsic
def sqrt(_: Any, block: Any) -> Definition:
    return _elementwise(lambda b, x: call(b, f"llvm.sqrt.v{LANES}f32", FLOATS, x), block)


@intrinsic
def low_halves(_: Any, first: Any, second: Any) -> Definition:
    """The lowest 16 bits of a float from each block, side by side in the place of one float."""

    def join(b: Any, low: ir.Value, high: ir.Value) -> ir.Value:
        halves = ir.VectorType(ir.IntType(16), 2 * LANES)
        order = [at for lane in range(LANES) for at in (2 * lane, 2 * (LANES + lane))]
        mask = ir.VectorType(ir.IntType(32), 2 * LANES)(order)
        return b.bitcast(b.shuffle_vector(b.bitcast(low, halves), b.bitcast(high, halves), mask), FLOATS)

    return _elementwise(join, first, second)


@intrinsic
def total(_: Any, block: Any) -> Definition:
    """The sum of all of a block's numbers."""

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector = reduce(builder.fadd, cgutils.unpack_tuple(builder, values[0]))
        scalar = FLOATS.element
        found = call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", scalar, scalar(0), vector)
        found.fastmath.add("reassoc")  # as a tree, not lane after lane
        return found

    return types.float32(block), emit
