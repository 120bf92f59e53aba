"""A bundle's small network over the signals."""

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.catalogue.items import Catalogue
from penchant.engines.cpu_kernel import DenseKernel
from penchant.engines.weights import Layer
from penchant.scoring.signal_reader import Reading, SignalReader
from penchant.signals.curves import first_layer
from penchant.signals.units import COLUMNS


class SignalNetwork:
    def __init__(self, bundle: Bundle, catalogue: Catalogue) -> None:
        self.reader = SignalReader(bundle.manifest, catalogue.vocabulary, catalogue.categories.take)
        self._catalogue = catalogue
        tensors = bundle.tensors("signals")
        self._bias = tensors["bias"]
        self._curves = tensors["grid"], tensors["curves"]
        self._hidden = DenseKernel(Layer(tensors["hidden"].T, tensors["hidden_bias"], slope=0))
        self._output = DenseKernel(Layer.without_bias(tensors["output"][None]))
        self.reader.reads_audience = bool(tensors["grid"][COLUMNS["audience"]].any())
        self.width = len(self._bias)

    def __call__(self, reading: Reading, rows: np.ndarray, profile: np.ndarray) -> np.ndarray:
        """rows: [C]; profile: [F] -> logits [C]"""
        first = self._catalogue.signal.take(rows)
        first_layer(reading.signals, reading.trust, first, self._bias + profile, *self._curves)
        return self._output(self._hidden(first))[:, 0]
