"""Activation functions on blocks. Those that need an exponential take it in base two."""

import math

from penchant.engines.cpu_kernel.blocks import Block, at_least, at_most, fma, low_bits_as_exponent
from penchant.system.compiling import inline

LOG2_E = math.log2(math.e)
SIGMOID_SCALE = -LOG2_E
TANH_SCALE = 2 * SIGMOID_SCALE

# Past 2^±40 nothing changes in float32, and the product of two gates is still far from subnormal (slow).
_LIMIT = 40.0
# Adding this rounds a float32 to a whole number, and leaves that number's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# The minimax fit of 2^f = (f² + a f + b) / (f² - a f + b) for |f| <= 1/2, good to 5e-7.
_A, _B = 8.677839, 25.039107


@inline
def _exp2(x: Block) -> tuple[Block, Block, Block]:
    """2^x as `power * above / below`. The caller divides, since most have a division to do anyway."""
    x = at_most(at_least(x, -_LIMIT), _LIMIT)
    rounded = x + _ROUNDER
    fraction = x - (rounded - _ROUNDER)
    even = fma(fraction, fraction, _B)
    return low_bits_as_exponent(rounded), fma(fraction, _A, even), fma(fraction, -_A, even)


@inline
def exp(x: Block) -> Block:
    power, above, below = _exp2(x * LOG2_E)
    return power * above / below


@inline
def sigmoid(scaled: Block) -> Block:
    """The sigmoid of x, given `x * SIGMOID_SCALE`."""
    power, above, below = _exp2(scaled)
    return below / fma(power, above, below)


@inline
def tanh(scaled: Block) -> Block:
    """The tanh of x, given `x * TANH_SCALE`."""
    return fma(sigmoid(scaled), 2.0, -1.0)


@inline
def leaky(x: Block, slope: float) -> Block:
    """Leaky ReLU, for a slope of any sign and size."""
    return fma(at_most(x, 0.0), slope - 1, x)
