"""LLVM instructions on one vector register. Blocks and the product are emitted from these."""

from collections.abc import Callable, Iterator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from penchant.engines.cpu_kernel.compiler import LANES

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)

# What an intrinsic returns: its signature, and a function that emits its instructions.
Definition = tuple[Any, Callable[..., Any]]


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, INTEGERS(None))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call one of LLVM's intrinsic functions."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def multiply_add(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *operands)


def multiply_add_pairs(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    """Add to each 32-bit integer of `sums` the dot product of two pairs of 16-bit integers. It needs VNNI."""
    operands = (builder.bitcast(vector, INTEGERS) for vector in (sums, left, right))
    return builder.bitcast(
        call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", INTEGERS, *operands), FLOATS
    )


class Memory:
    """Reads and writes an array 32 bits at a time: a float, or a pair of 16-bit integers.

    It checks bounds under NUMBA_BOUNDSCHECK.
    """

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: types.Array, array: ir.Value) -> None:
        self._group = 32 // kind.dtype.bitwidth
        self._context, self._builder, self._kind = context, builder, kind
        self._array = context.make_array(kind)(context, builder, array)
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)

    def read(self, start: list[ir.Value], count: int) -> list[ir.Value]:
        """`count` vectors along the last axis, from the index `start` on."""
        return [self._builder.load(pointer, align=4) for pointer in self._vectors(start, count)]

    def write(self, start: list[ir.Value], vectors: list[ir.Value]) -> None:
        for pointer, vector in zip(self._vectors(start, len(vectors)), vectors, strict=True):
            self._builder.store(vector, pointer, align=4)

    def splats(self, start: list[ir.Value], count: int) -> Iterator[ir.Value]:
        """`count` numbers, each across a vector. Each is read only when asked for, to spare registers."""
        for offset in range(count):
            yield splat(self._builder, self._builder.load(self._locate(start, offset, FLOATS.element)))

    def _vectors(self, start: list[ir.Value], count: int) -> list[ir.Value]:
        assert self._kind.layout == "C"
        self._locate(start, count * LANES - 1, FLOATS)  # for its check
        return [self._locate(start, index * LANES, FLOATS) for index in range(count)]

    def _locate(self, start: list[ir.Value], offset: int, item: ir.Type) -> ir.Value:
        builder, check = self._builder, bool(numba.config.BOUNDSCHECK)
        index = [*start[:-1], builder.add(start[-1], cgutils.intp_t(offset * self._group))]
        found = cgutils.get_item_pointer(self._context, builder, self._kind, self._array, index, False, check)
        return builder.bitcast(found, item.as_pointer())
