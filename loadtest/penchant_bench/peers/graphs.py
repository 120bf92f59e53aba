"""A plain DIEN as the peers' ONNX graphs, each unrolled for one exact history length.

Both take `user` [1], `history` [T] and `candidates` [C] as rows, and give `scores` [C].
"""

import io
import logging
import tempfile
import warnings
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, load_from_string, numpy_helper
from torch import Tensor, nn

from penchant_train.export.graphs import OPSET
from penchant_train.importers.plain_model import PlainDien

INPUTS = ("user", "history", "candidates")


class _RowPerCandidate(nn.Module):
    def __init__(self, plain: PlainDien) -> None:
        super().__init__()
        self.plain = plain

    def forward(self, user: Tensor, history: Tensor, candidates: Tensor) -> Tensor:
        rows = candidates.shape[0]
        length = (history > 0).sum().expand(rows)
        return self.plain(user.expand(rows), history.expand(rows, -1), length, candidates).sigmoid()


def row_per_candidate(plain: PlainDien, steps: int) -> bytes:
    """What model libraries export: the training graph, which repeats the user's work for each candidate."""
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _RowPerCandidate(plain).eval(),
            tuple(torch.ones(size, dtype=torch.long) for size in (1, steps, 3)),
            graph,  # type: ignore[arg-type]
            input_names=list(INPUTS),
            output_names=["scores"],
            dynamic_axes={"candidates": {0: "C"}, "scores": {0: "C"}},
            opset_version=OPSET,
            dynamo=False,
        )
    return graph.getvalue()


class _Builder:
    """Writes nodes one by one: tracing a thousand steps in torch would take minutes."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._names = (f"value{number}" for number in count())

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are the names of earlier values, or constants."""
        return self.many(1, operator, *inputs, **attributes)[0]

    def many(self, outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        names = [next(self._names) for _ in range(outputs)]
        self._nodes.append(helper.make_node(operator, given, names, **attributes))
        return names

    def constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, next(self._names)))
        return self._constants[-1].name

    def finish(self, scores: str, steps: int) -> bytes:
        sizes: tuple[int | str, ...] = (1, steps, "C")
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, [size])
            for name, size in zip(INPUTS, sizes, strict=True)
        ]
        outputs = [helper.make_tensor_value_info(scores, TensorProto.FLOAT, ["C"])]
        graph = helper.make_graph(self._nodes, "hand-split", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()


def hand_split(plain: Any, steps: int) -> bytes:
    """What an expert would write: the user's work once, and only the rest for each candidate."""
    op = _Builder()
    items = op.constant(plain.item_embedding.weight)
    queries = op("Gather", items, "candidates")  # [C, D]
    head, *rest = plain.predictor
    widths = plain.user_embedding.embedding_dim, plain.item_embedding.embedding_dim
    for_user, for_query, for_interest = head.weight.T.tensor_split([widths[0], sum(widths)])
    bias = op("Gemm", op("Gather", plain.user_embedding.weight, "user"), for_user, head.bias)
    first = op("Gemm", queries, for_query, bias)
    if steps:
        states = _extract(op, plain.extractor.cell, op("Gather", items, "history"))
        attention = _attend(op, plain.attention.network, states, queries, steps)
        interest = _evolve(op, plain.evolution.cell, states, attention, steps)
        first = op("Gemm", interest, for_interest, first)
    return op.finish(op("Sigmoid", op("Squeeze", _tower(op, rest, first), [1])), steps)


def hand_split_in_int8(plain: Any, steps: int) -> bytes:
    """With ONNX Runtime's dynamic quantisation, which takes each product that has constant weights."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        logging.disable(logging.WARNING)  # its advice on pre-processing
        try:
            quantize_dynamic(
                load_from_string(hand_split(plain, steps)), path, op_types_to_quantize=["MatMul"]
            )
        finally:
            logging.disable(logging.NOTSET)
        return path.read_bytes()


def _extract(op: _Builder, cell: nn.GRUCell, history: str) -> str:
    """[T, D] -> [T, D], by ONNX's own GRU, which stacks its first two gates the other way round."""

    def reordered(gates: Tensor) -> Tensor:
        reset, update, new = gates.chunk(3)
        return torch.cat([update, reset, new])[None]

    biases = torch.cat([reordered(cell.bias_ih), reordered(cell.bias_hh)], 1)
    weights = reordered(cell.weight_ih), reordered(cell.weight_hh), biases
    states = op(
        "GRU", op("Unsqueeze", history, [1]), *weights, hidden_size=cell.hidden_size, linear_before_reset=1
    )
    return op("Squeeze", states, [1, 2])


def _attend(op: _Builder, network: Any, states: str, queries: str, steps: int) -> str:
    """[T, D] and [C, D] -> [T, C]. Each step's state is folded into a first layer of its own."""
    first, *rest = network
    for_state, for_query, for_difference, for_product = first.weight.T.chunk(4)
    scaled = op("Mul", op("Unsqueeze", states, [2]), for_product)
    weights = op("Add", scaled, for_query - for_difference)  # [T, D, A]
    offsets = op("Unsqueeze", op("Gemm", states, for_state + for_difference, first.bias), [1])
    pairs = op("Reshape", op("Add", op("MatMul", queries, weights), offsets), [-1, first.out_features])
    return op("Softmax", op("Reshape", _tower(op, rest, pairs), [steps, -1]), axis=0)


def _evolve(op: _Builder, cell: Any, states: str, attention: str, steps: int) -> str:
    """[T, D] and [T, C] -> [C, H]. Gate by gate, so that each product fuses with its bias and activation."""
    own_r, own_u, own_n = cell.hidden_linear.bias.chunk(3)
    biases = cell.input_linear.bias + torch.cat([own_r, own_u, 0 * own_n])
    drives = [
        op.many(steps, "Split", op("Gemm", states, weight.T, bias))
        for weight, bias in zip(cell.input_linear.weight.chunk(3), biases.chunk(3), strict=True)
    ]
    shares = op.many(steps, "Split", op("Transpose", attention), axis=1)
    for_r, for_u, for_n = (op.constant(weight.T) for weight in cell.hidden_linear.weight.chunk(3))
    bias_n, state = op.constant(own_n), op.constant(0 * own_n[None])
    for drive_r, drive_u, drive_n, share in zip(*drives, shares, strict=True):
        reset = op("Sigmoid", op("Gemm", state, for_r, drive_r))
        update = op("Sigmoid", op("Gemm", state, for_u, drive_u))
        new = op("Tanh", op("Add", op("Mul", reset, op("Gemm", state, for_n, bias_n)), drive_n))
        state = op("Add", state, op("Mul", op("Mul", share, update), op("Sub", new, state)))
    return state


def _tower(op: _Builder, layers: list[Any], values: str) -> str:
    """With LeakyRelu for PRelu: the same function, at a third of the cost in ONNX Runtime."""
    for layer in layers:
        if isinstance(layer, nn.PReLU):
            values = op("LeakyRelu", values, alpha=layer.weight.item())
        else:
            values = op("Gemm", values, layer.weight.T, layer.bias)
    return values
