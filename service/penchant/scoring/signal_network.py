"""A bundle's small network over the signals, and how its logit is blended with the sequence model's."""

from collections.abc import Sequence

import numpy as np
from numba import types

from penchant.bundles.bundle import Bundle, SignalSettings
from penchant.catalogue.items import Catalogue
from penchant.engines.cpu_kernel import DenseKernel
from penchant.engines.weights import Layer
from penchant.scoring.query import Query
from penchant.scoring.signal_reader import SignalReader
from penchant.signals.measure import COUNT, PAIR, is_repeat
from penchant.system.compiling import compile_kernel


class SignalNetwork:
    def __init__(self, bundle: Bundle, settings: SignalSettings, catalogue: Catalogue) -> None:
        self.reader = SignalReader(
            settings, bundle.manifest.target, catalogue.vocabulary, catalogue.categories.take
        )
        self._catalogue = catalogue
        tensors = bundle.tensors("signals")
        self._bias = tensors["bias"]
        self._curves = tensors["grid"], tensors["curves"]
        self._hidden = DenseKernel(Layer(tensors["hidden"].T, tensors["hidden_bias"], slope=0))
        self._output = DenseKernel(Layer.without_bias(tensors["output"][None]))
        self.width = len(self._bias)

    def __call__(
        self, query: Query, items: Sequence[str], rows: np.ndarray, profile: np.ndarray, sequence: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """rows, and the sequence model's logits: [C]; profile: [F] -> logits, and signals [C, COUNT]"""
        signals, blend = self.reader(query, items, rows)
        first = self._catalogue.signal.take(rows)
        _first_layer(signals, first, self._bias + profile, *self._curves)
        logits = self._output(self._hidden(first))[:, 0]
        return blend(logits, sequence, self._catalogue.prior.take(rows), is_repeat(signals)), signals


def _run_first_layer(
    signals: np.ndarray,
    first: np.ndarray,
    common: np.ndarray,
    grid: np.ndarray,
    curves: np.ndarray,
) -> None:
    """A signal adds a point on its curve to the first layer, and a missing one adds nothing.

    first: [C, F], each item's own share, which becomes the layer's output; common: [F];
    grid: [COUNT, 2], each curve's start and its knots a unit; curves: [COUNT, knots, F]
    """
    count, width = first.shape
    last, zero = np.float32(curves.shape[1] - 1), np.float32(0)
    sums = np.empty(width, np.float32)
    for at in range(-1 if count else 0, count):  # -1 takes the user's signals, once for all
        for unit in range(width):
            sums[unit] = common[unit] if at < 0 else common[unit] + first[at, unit]
        for signal in range(0 if at < 0 else PAIR, PAIR if at < 0 else COUNT):
            value = signals[max(at, 0), signal]
            if value == value:
                curve = np.uint64(signal)
                place = min(max((value - grid[curve, 0]) * grid[curve, 1], zero), last)
                knot = min(np.uint64(place), np.uint64(last - 1))
                share = place - np.float32(knot)
                for unit in range(width):  # by whole indices: Numba's slices would take most of the time
                    below, above = curves[curve, knot, unit], curves[curve, knot + np.uint64(1), unit]
                    sums[unit] += below + share * (above - below)
        if at < 0:
            common = sums.copy()
            continue
        for unit in range(width):
            first[at, unit] = max(sums[unit], zero)


_VECTOR, _MATRIX = types.float32[::1], types.float32[:, ::1]
_first_layer = compile_kernel(_run_first_layer, _MATRIX, _MATRIX, _VECTOR, _MATRIX, types.float32[:, :, ::1])
