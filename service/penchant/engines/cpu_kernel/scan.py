"""The scan: an evolution whose gates are the user's alone, which leaves two multiply-adds a unit and step."""

from collections.abc import Callable
from functools import cache

from penchant.engines.cpu_kernel.blocks import fma, load, spread, store, zeros
from penchant.engines.cpu_kernel.compiler import LANES, MATRIX, REGISTERS, subroutine
from penchant.engines.cpu_kernel.layout import aligned_empty, aligned_zeros, round_up
from penchant.engines.weights import Floats
from penchant.system.compiling import compile_kernel

# The state of this many candidates, by this many vectors of units, stays in registers through all steps.
ROWS, VECTORS = (8, 2) if REGISTERS == 32 else (4, 2)
STRIP = VECTORS * LANES


class ScanKernel:
    """Runs `s += a * (u * n - u * s)` for each candidate. One instance serves any number of threads."""

    def __init__(self) -> None:
        self._kernel = _compile()

    def __call__(self, drive: Floats, attention: Floats) -> Floats:
        """The last state [C, H], from drive [T, 2H], which is u and then u * n, and attention [T, C]."""
        if len(drive) != len(attention):  # the compiled code checks no bounds
            raise ValueError(f"Drive {drive.shape} and attention {attention.shape} differ in steps.")
        return self._kernel(drive, attention)


@cache
def _compile() -> Callable[..., Floats]:
    def scan(drive: Floats, attention: Floats) -> Floats:
        steps, candidates = attention.shape
        width = drive.shape[1] // 2
        interest = aligned_empty((candidates, round_up(width, STRIP)))
        gates = aligned_zeros((2, steps, STRIP))
        whole = candidates // ROWS * ROWS
        for unit in range(0, width, STRIP):
            for step in range(steps):
                for lane in range(min(STRIP, width - unit)):
                    gates[0, step, lane] = -drive[step, unit + lane]
                    gates[1, step, lane] = drive[step, width + unit + lane]
            _scan_strip(interest, 0, whole, unit, gates, attention, ROWS)
            _scan_strip(interest, whole, candidates, unit, gates, attention, 1)
        return interest[:, :width]

    return compile_kernel(scan, MATRIX, MATRIX)


@subroutine
def _scan_strip(
    interest: Floats, start: int, stop: int, unit: int, gates: Floats, attention: Floats, rows: int
) -> None:
    """Fill `interest[start:stop, unit:][:, :STRIP]`, from gates [2, T, STRIP]: -u, and u * n."""
    for first in range(start, stop, rows):
        state = zeros(rows, VECTORS)
        for step in range(len(attention)):
            change = fma(state, load(gates[0], step, 0, 1, VECTORS), load(gates[1], step, 0, 1, VECTORS))
            state = fma(spread(attention[step], first, rows, VECTORS), change, state)
        store(interest, first, unit, state)
