"""A bundle's graphs on ONNX Runtime. Import ONNX Runtime from here alone."""

import os
from collections.abc import Mapping

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import

import onnxruntime as ort


def session_options() -> ort.SessionOptions:
    """One thread: `Model` spreads candidates over cores itself, for every engine alike."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return options


class Graph:
    """Picks its inputs by name from the values so far, and returns its outputs by name."""

    def __init__(self, graph: bytes) -> None:
        self._session = ort.InferenceSession(graph, session_options(), providers=["CPUExecutionProvider"])
        self.shapes = {node.name: node.shape for node in self._session.get_inputs()}
        # The wrapper around this checks what `__call__` ensures, and takes as long as a small graph.
        self._run = self._session._sess.run
        self._outputs = [node.name for node in self._session.get_outputs()]

    def __call__(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self._run(self._outputs, {name: values[name] for name in self.shapes}, None)
        return dict(zip(self._outputs, results, strict=True))
