"""A Numba type for a small matrix that lives in vector registers.

A block has a row for each unit of a layer and a lane for each candidate. Its arithmetic is elementwise and
broadcasts like NumPy's, over scalars and single rows. Its shape is part of its type, so every operation
unrolls into plain vector instructions, and `rows` and `vectors` must be constants.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from penchant.engines.cpu_kernel.compiler import LANES

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)

# What an intrinsic returns: its signature, and a function that emits its instructions.
Definition = tuple[Any, Callable[..., Any]]


class Block(types.Type):
    """`rows` by `vectors * LANES` floats."""

    def __init__(self, rows: int, vectors: int) -> None:
        self.rows, self.vectors = rows, vectors
        self.cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
        super().__init__(f"Block{rows}x{vectors}")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(_VECTOR, len(block.cells)))


def _splat(builder: Any, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(_VECTOR(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _fma(builder: Any, *operands: ir.Value) -> ir.Value:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, operands)


def _row(
    context: Any, builder: Any, kind: Any, array: Any, start: list[Any], length: int, row: int = 0
) -> Any:
    """Point at `length` floats, `row` rows below the index `start`; checked under NUMBA_BOUNDSCHECK."""
    assert kind.layout == "C" and kind.dtype == types.float32 and kind.ndim == len(start)
    array = context.make_array(kind)(context, builder, array)
    *outer, column = start
    outer = [builder.add(index, index.type(row)) for index in outer]
    if numba.config.BOUNDSCHECK:
        last = builder.add(column, column.type(length - 1))
        cgutils.get_item_pointer(context, builder, kind, array, [*outer, last], boundscheck=True)
    return cgutils.get_item_pointer(
        context, builder, kind, array, [*outer, column], boundscheck=bool(numba.config.BOUNDSCHECK)
    )


def _vectors(context: Any, builder: Any, kind: Any, array: Any, start: list[Any], block: Block) -> list[Any]:
    """Point at each vector of a block in memory."""
    length = block.vectors * LANES
    rows = [_row(context, builder, kind, array, start, length, row) for row in range(block.rows)]
    return [builder.gep(rows[row], [cgutils.intp_t(vector * LANES)]) for row, vector in block.cells]


def _read(builder: Any, pointer: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)


def _read_splat(builder: Any, pointer: ir.Value, offset: int) -> ir.Value:
    return _splat(builder, builder.load(builder.gep(pointer, [cgutils.intp_t(offset)])))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, row: Any, column: Any, rows: Any, vectors: Any) -> Definition:
    """The block of a matrix whose corner is at `array[row, column]`."""
    block = Block(rows.literal_value, vectors.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointers = _vectors(context, builder, array, values[0], values[1:3], block)
        return cgutils.pack_array(builder, [_read(builder, pointer) for pointer in pointers])

    return block(array, types.intp, types.intp, rows, vectors), emit


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, block: Any) -> Definition:
    """Write a block into a matrix, with its corner at `array[row, column]`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointers = _vectors(context, builder, array, values[0], values[1:3], block)
        for pointer, vector in zip(pointers, cgutils.unpack_tuple(builder, values[3]), strict=True):
            builder.store(vector, builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return types.none(array, types.intp, types.intp, block), emit


@intrinsic(prefer_literal=True)
def spread(_: Any, array: Any, start: Any, rows: Any, vectors: Any) -> Definition:
    """A block whose row i holds `array[start + i]` in every lane."""
    block = Block(rows.literal_value, vectors.literal_value)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = _row(context, builder, array, values[0], [values[1]], block.rows)
        splats = [_read_splat(builder, pointer, row) for row in range(block.rows)]
        return cgutils.pack_array(builder, [splats[row] for row, _ in block.cells])

    return block(array, types.intp, rows, vectors), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, rows: Any, vectors: Any) -> Definition:
    block = Block(rows.literal_value, vectors.literal_value)
    return block(rows, vectors), lambda context, *_: context.get_constant_null(block)


@intrinsic(prefer_literal=True)
def part(_: Any, block: Any, index: Any, rows: Any) -> Definition:
    """Part `index` of a block that is cut into parts of `rows` rows. -1 is the last."""
    piece = Block(rows.literal_value, block.vectors)
    size = len(piece.cells)

    def emit(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, vectors[index.literal_value * size :][:size])

    return piece(block, index, rows), emit


@intrinsic
def add_outer(_: Any, block: Any, weights: Any, inputs: Any, index: Any) -> Definition:
    """`block + outer(weights[index], inputs[index])`, in the order that needs the fewest registers."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start = [values[3], cgutils.intp_t(0)]
        column = _row(context, builder, weights, values[1], start, block.rows)
        pointers = _vectors(context, builder, inputs, values[2], start, Block(1, block.vectors))
        vectors = [_read(builder, pointer) for pointer in pointers]
        totals = iter(cgutils.unpack_tuple(builder, values[0]))
        sums = []
        for row in range(block.rows):
            weight = _read_splat(builder, column, row)
            sums += [_fma(builder, weight, vector, next(totals)) for vector in vectors]
        return cgutils.pack_array(builder, sums)

    return block(block, weights, inputs, types.intp), emit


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
                vectors = [_splat(builder, context.cast(builder, value, kind, types.float32))]
            columns.append(vectors * (len(block.cells) // len(vectors)))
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
    return _elementwise(_fma, left, right, addend)


@intrinsic
def at_least(_: Any, block: Any, bound: Any) -> Definition:
    return _elementwise(lambda b, x, low: b.select(b.fcmp_ordered("<", x, low), low, x), block, bound)


@intrinsic
def at_most(_: Any, block: Any, bound: Any) -> Definition:
    return _elementwise(lambda b, x, high: b.select(b.fcmp_ordered(">", x, high), high, x), block, bound)


@intrinsic
def low_bits_as_exponent(_: Any, block: Any) -> Definition:
    """Shift each float's lowest bits up into its exponent, which leaves a power of two."""
    return _elementwise(lambda b, x: b.bitcast(b.shl(b.bitcast(x, _INTEGERS), _INTEGERS(23)), _VECTOR), block)
