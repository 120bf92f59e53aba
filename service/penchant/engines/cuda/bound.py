"""Graphs with buffers at fixed addresses for each shape, which is what replaying a CUDA graph needs."""

import contextlib
import io
from collections.abc import Sequence

import numpy as np

from penchant.engines.cuda.buckets import Shape, padded
from penchant.engines.graphs import ort, session_options

CUDA = "CUDAExecutionProvider"
CUDA_OPTIONS = {
    "use_tf32": "0",  # its 10-bit products would miss the 1e-5 that scores are held to
    "cudnn_conv_algo_search": "HEURISTIC",
    "arena_extend_strategy": "kSameAsRequested",
}
TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
# The evolution's block reads its state in its first step and writes it in its last, so one buffer serves.
SHARED_BUFFERS = {"previous": "interest"}


def open_session(graph: bytes, device: str, capture: bool) -> ort.InferenceSession:
    if device == "cpu":
        return ort.InferenceSession(graph, session_options(), providers=["CPUExecutionProvider"])
    with contextlib.redirect_stdout(io.StringIO()) as complaints:  # standard output is for results
        ort.preload_dlls()
    provider = CUDA, CUDA_OPTIONS | {"enable_cuda_graph": str(int(capture))}
    session = ort.InferenceSession(graph, session_options(), providers=[provider], enable_fallback=False)
    if CUDA not in session.get_providers():  # it has gone over to the CPU, even with fallback off
        first_complaint = complaints.getvalue().splitlines()[:1]
        raise RuntimeError(". ".join(["ONNX Runtime's CUDA provider did not load", *first_complaint]))
    return session


class Buffers:
    """The values that pass between some graphs, at one shape."""

    def __init__(self, shape: Shape, device: str) -> None:
        self._shape, self._device = shape, device
        self._values: dict[tuple[str, tuple[int, ...]], ort.OrtValue] = {}

    def of(self, node: ort.NodeArg) -> ort.OrtValue:
        name, shape = SHARED_BUFFERS.get(node.name, node.name), self._shape.of(node.shape)
        if (name, shape) not in self._values:
            zeros = np.zeros(shape, TYPES[node.type])
            self._values[name, shape] = ort.OrtValue.ortvalue_from_numpy(zeros, self._device, 0)
        return self._values[name, shape]


class BoundGraph:
    """One graph at one shape. `number` tells it from the session's other shapes."""

    def __init__(self, session: ort.InferenceSession, buffers: Buffers, number: int) -> None:
        self.inputs = {node.name: buffers.of(node) for node in session.get_inputs()}
        self.outputs = {node.name: buffers.of(node) for node in session.get_outputs()}
        self._types = {node.name: TYPES[node.type] for node in session.get_inputs()}
        self._session, self._binding, self._options = session, session.io_binding(), ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(number))
        for name, value in self.inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self.outputs.items():
            self._binding.bind_ortvalue_output(name, value)

    def write(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        """Fill an input from one array for each user. All the rest becomes zero."""
        self.inputs[name].update_inplace(padded(arrays, self.inputs[name].shape(), self._types[name]))
        # Binding copies an input that the session wants on the host, and that copy would go stale.
        self._binding.bind_ortvalue_input(name, self.inputs[name])

    def run(self) -> None:
        self._binding.synchronize_inputs()  # copies go on another stream than the session's
        self._session.run_with_iobinding(self._binding, self._options)

    def read(self, name: str) -> np.ndarray:
        """A copy, because on the CPU `numpy` is a view of what the next launch overwrites."""
        return np.array(self.outputs[name].numpy())
