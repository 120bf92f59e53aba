"""A bundle's small network over the signals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.bundles.features import BLANK, FIRST_VALUE, Feature
from penchant.catalogue.items import Catalogue
from penchant.engines.cpu_kernel import DenseKernel
from penchant.engines.cpu_kernel.curves import CurvesKernel
from penchant.engines.weights import Layer
from penchant.errors import UserError
from penchant.scoring.signal_reader import Reading, SignalReader
from penchant.signals.units import COLUMNS


class SignalNetwork:
    def __init__(self, bundle: Bundle, catalogue: Catalogue) -> None:
        texts = catalogue.text.take if catalogue.text else None
        self.reader = SignalReader(bundle.manifest, catalogue.vocabulary, catalogue.categories.take, texts)
        self._catalogue = catalogue
        tensors = bundle.tensors("signals")
        self._bias = tensors["bias"]
        self._curves = CurvesKernel(tensors["grid"], tensors["curves"], COLUMNS["user"].stop)
        self._hidden = DenseKernel(Layer(tensors["hidden"].T, tensors["hidden_bias"], slope=0))
        output = Layer.without_bias(tensors["output"][None])
        if bundle.manifest.goals:
            weight = np.vstack([output.weight, tensors["goals"]])
            output = Layer(weight, np.r_[output.bias, tensors["goal_bias"]], slope=1)
        self._output = DenseKernel(output)
        features = bundle.manifest.candidate_features
        tables = bundle.tensors("features") if features else {}
        self._features = [(feature, tables[f"request.{feature.name}"]) for feature in features]
        self.reader.reads_audience = bool(tensors["grid"][COLUMNS["audience"]].any())
        self.width = len(self._bias)

    def __call__(
        self, reading: Reading, rows: np.ndarray, profile: np.ndarray, features: Mapping[str, Sequence[Any]]
    ) -> np.ndarray:
        """rows: [C]; profile: [F] -> logits [C, 1 + goals]"""
        first = self._catalogue.vectors("signal", rows, reading.without)
        for feature, table in self._features:
            values = features.get(feature.name)
            first += table[BLANK] if values is None or not len(rows) else _embedded(feature, values, table)
        self._curves(reading.signals, reading.trust, first, self._bias + profile)
        return self._output(self._hidden(first))


def _embedded(feature: Feature, values: Sequence[Any], table: np.ndarray) -> np.ndarray:
    """As `Feature.embed_each`, but quick enough for every candidate of a request. [C, F]"""
    if not feature.is_number:
        codes: dict[Any, int] = {}
        places = [codes.setdefault(value, len(codes)) for value in values]
        return feature.embed_each(list(codes), table)[places]
    try:
        amounts = np.array([None if value == "" else value for value in values], float)
    except ValueError:
        raise UserError(f"features.{feature.name} must hold numbers, as in training") from None
    rows = np.interp(amounts, feature.knots, np.arange(FIRST_VALUE, feature.size))
    rows[np.isnan(amounts)] = BLANK
    below = rows.astype(np.intp)
    lower, upper = table[below], table.take(below + 1, axis=0, mode="clip")
    return lower + (rows - below).astype(np.float32)[:, None] * (upper - lower)
