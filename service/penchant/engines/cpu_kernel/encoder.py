"""DIEN's encoder: a GRU over the history, and all that the later stages need of the user."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import typeof, types

from penchant.engines.cpu_kernel.activations import SIGMOID_SCALE, TANH_SCALE, sigmoid, tanh
from penchant.engines.cpu_kernel.blocks import fma, load, store
from penchant.engines.cpu_kernel.compiler import CONTIGUOUS, MATRIX, subroutine
from penchant.engines.cpu_kernel.dense import STRIP, VECTORS, Dense, dense, pack_dense, padded
from penchant.engines.cpu_kernel.layout import aligned_empty, aligned_zeros, pack_weights
from penchant.engines.cpu_kernel.product import product
from penchant.engines.weights import EncoderWeights, Floats, Layer
from penchant.system.compiling import compile_kernel

GATE_VECTORS = 3 * VECTORS  # a strip of units has its three gates side by side


class EncoderKernel:
    """One instance serves any number of threads."""

    def __init__(self, weights: EncoderWeights, longest: int) -> None:
        self._widths = weights.input.weight.shape[1], weights.profile.weight.shape[1]
        self._units, step_width = len(weights.profile.bias), weights.hidden.weight.shape[1]
        nothing = Layer(weights.hidden.weight[:0], weights.hidden.bias[:0], 1)
        # One layer gives all that is read at each step. A scan's drive comes first, to be activated in place.
        readers = dict(sorted(weights.readers.items(), key=lambda reader: reader[0] != "drive"))
        ends = np.cumsum([len(layer.bias) for layer in readers.values()]).tolist()
        self._columns = [
            (name, (slice(None), slice(start, end)))
            for name, start, end in zip(readers, [0, *ends], ends, strict=False)
        ]
        joined = Layer(
            np.vstack([layer.weight for layer in readers.values()]),
            np.hstack([layer.bias for layer in readers.values()]),
            1,
        )
        hidden = _by_strips(weights.hidden, step_width)
        layers = (
            pack_dense(_by_strips(weights.input, step_width)),
            (pack_weights(hidden.weight, 3 * STRIP), pack_dense(hidden)[1], 1.0),
            *map(pack_dense, (joined, weights.profile, weights.taste or nothing)),
        )
        self._longest = longest
        fading = np.arange(1.0, longest + 1) ** -weights.fading
        by_age = np.array([fading, np.cumsum(fading**2) ** -0.5], np.float32)
        self._weights = layers, by_age, ends[0] // 2 if weights.scan else 0
        self._kernel = _compile(*map(typeof, self._weights))

    def __call__(self, history: Floats, profile: Floats) -> dict[str, Floats]:
        """From history [T, D] and profile [1, U]: `keys` and each reader, [T, ...], `bias` and `taste`.

        Unless a reader has that name, the keys are the GRU's states.
        """
        steps, width = history.shape
        if steps > self._longest or (width, profile.shape[1]) != self._widths:  # no bounds are checked later
            raise ValueError(f"History {history.shape} or profile {profile.shape} does not fit the model.")
        keys, read, bias, taste = self._kernel(np.ascontiguousarray(history), profile, *self._weights)
        values = {"keys": keys, "bias": bias[:, : self._units], "taste": taste}
        for name, columns in self._columns:
            values[name] = read[columns]
        return values


def _by_strips(gates: Layer, width: int) -> Layer:
    """Order a GRU's rows by strip and then by gate, and fold in the scales that the activations expect."""
    rows = np.zeros((3, padded(width), gates.weight.shape[1] + 1), np.float32)
    rows[:, :width] = np.column_stack([gates.weight, gates.bias]).reshape(3, width, -1)
    rows *= np.array([SIGMOID_SCALE, SIGMOID_SCALE, TANH_SCALE], np.float32)[:, None, None]
    rows = rows.reshape(3, -1, STRIP, rows.shape[2]).swapaxes(0, 1).reshape(-1, rows.shape[2])
    return Layer(rows[:, :-1], rows[:, -1], 1)


@cache
def _compile(*weight_types: types.Type) -> Callable[..., tuple[Floats, ...]]:
    def encode(
        history: Floats, profile: Floats, layers: tuple[Dense, ...], fading: Floats, scan_width: int
    ) -> tuple[Floats, ...]:
        for_input, for_hidden, for_readers, for_profile, for_taste = layers
        steps, width = len(history), for_hidden[0].shape[1]
        states = aligned_zeros((steps + 1, padded(width)))
        _run_gru(states, dense(history, for_input), for_hidden, aligned_empty((1, 3 * STRIP)))
        read = dense(states[1:], for_readers)
        _open_scan_gates(read, scan_width, aligned_zeros((2, padded(scan_width))))
        taste = dense(states[steps:], for_taste)
        _add_fading_sum(taste[0][: history.shape[1]], history, fading)
        return states[1:, :width], read, dense(profile, for_profile), taste[:, : history.shape[1]]

    return compile_kernel(encode, CONTIGUOUS, MATRIX, *weight_types)


@subroutine
def _run_gru(states: Floats, inputs: Floats, hidden: Dense, sums: Floats) -> None:
    """Fill states [T + 1, S] after the first. As in torch's GRU, the gate z weights the old state."""
    weights, bias, _ = hidden
    for step in range(len(inputs)):
        state = states[step : step + 1, : weights.shape[1] if step else 0].T
        for strip in range(len(weights)):
            at = 3 * STRIP * strip
            store(sums, 0, 0, product(load(bias, 0, at, 1, GATE_VECTORS), state, weights[strip], None))
            r = sigmoid(load(sums, 0, 0, 1, VECTORS) + load(inputs, step, at, 1, VECTORS))
            z = sigmoid(load(sums, 0, STRIP, 1, VECTORS) + load(inputs, step, at + STRIP, 1, VECTORS))
            into_n = load(inputs, step, at + 2 * STRIP, 1, VECTORS)
            n = tanh(fma(r, load(sums, 0, 2 * STRIP, 1, VECTORS), into_n))
            store(
                states, step + 1, strip * STRIP, fma(z, load(states, step, strip * STRIP, 1, VECTORS) - n, n)
            )


@subroutine
def _open_scan_gates(read: Floats, width: int, gates: Floats) -> None:
    """Replace the first `2 * width` columns, what goes into u and into n, by u and u * n."""
    for step in range(len(read)):
        for unit in range(width):
            gates[0, unit], gates[1, unit] = read[step, unit], read[step, width + unit]
        for unit in range(0, width, STRIP):
            u = sigmoid(load(gates, 0, unit, 1, VECTORS) * SIGMOID_SCALE)
            store(gates, 0, unit, u)
            store(gates, 1, unit, u * tanh(load(gates, 1, unit, 1, VECTORS) * TANH_SCALE))
        for unit in range(width):
            read[step, unit], read[step, width + unit] = gates[0, unit], gates[1, unit]


@subroutine
def _add_fading_sum(taste: Floats, history: Floats, fading: Floats) -> None:
    """Add the items. `fading` has the weight of each age, and the scale of each length of history."""
    steps = len(history)
    for step in range(steps):
        weight = fading[0, steps - 1 - step] * fading[1, steps - 1]
        for unit in range(len(taste)):
            taste[unit] += weight * history[step, unit]
