"""LLVM instructions on one vector register. Blocks and the product are emitted from these."""

from collections.abc import Callable, Iterator
from functools import partial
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


def multiply_add(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, operands)


class Memory:
    """Reads and writes along the last axis of a float32 array, checked under NUMBA_BOUNDSCHECK."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: types.Array, array: ir.Value) -> None:
        assert kind.layout == "C" and kind.dtype == types.float32
        self._context, self._builder, self._kind = context, builder, kind
        self._array = context.make_array(kind)(context, builder, array)
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)

    def read(self, start: list[ir.Value], count: int) -> list[ir.Value]:
        """`count` vectors, from the index `start` on."""
        return [self._builder.load(pointer, align=4) for pointer in self._pointers(start, count, FLOATS)]

    def write(self, start: list[ir.Value], vectors: list[ir.Value]) -> None:
        for pointer, vector in zip(self._pointers(start, len(vectors), FLOATS), vectors, strict=True):
            self._builder.store(vector, pointer, align=4)

    def splats(self, start: list[ir.Value], count: int) -> Iterator[ir.Value]:
        """`count` floats, each across a vector. Each is read only when asked for, to spare registers."""
        for pointer in self._pointers(start, count, FLOATS.element):
            yield splat(self._builder, self._builder.load(pointer))

    def _pointers(self, start: list[ir.Value], count: int, item: ir.Type) -> list[ir.Value]:
        builder, check = self._builder, bool(numba.config.BOUNDSCHECK)
        locate = partial(cgutils.get_item_pointer, self._context, builder, self._kind, self._array)
        if check:
            length = count * (LANES if item is FLOATS else 1)
            locate([*start[:-1], builder.add(start[-1], cgutils.intp_t(length - 1))], boundscheck=True)
        first = builder.bitcast(locate(start, boundscheck=check), item.as_pointer())
        return [builder.gep(first, [cgutils.intp_t(index)]) for index in range(count)]
