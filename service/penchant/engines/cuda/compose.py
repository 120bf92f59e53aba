"""A bundle's scoring stages joined into one graph with one input, so that a batch takes one copy each way."""

import itertools
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from penchant.bundles.bundle import Bundle

INPUT = "packed"


class Composition:
    """For histories of up to `steps`, which it rounds up to whole blocks of the evolution.

    The input has a row for each user: the encoder's values, each at its place in `starts`, and last the
    candidates. Whatever a row leaves zero is padding, which changes no score.
    """

    def __init__(self, bundle: Bundle, steps: int) -> None:
        models = [onnx.load_from_string(bundle.graph(stage.name)) for stage in bundle.manifest.stages[1:]]
        graphs = [model.graph for model in models]
        blocks = [_shapes(graph)["attention"][1] for graph in graphs if "previous" in _shapes(graph)]
        block = math.lcm(*map(int, blocks))
        self.steps = -(-max(steps, 1) // block) * block
        self.starts: dict[str, int] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._numbers = itertools.count()

        values = self._unpack(graphs)
        for graph in graphs:
            values[graph.output[0].name] = self._stage(graph, values)
        outputs = [name for name in ("logits", "attention") if name in values]
        self._nodes += [helper.make_node("Identity", [values[name]], [name]) for name in outputs]
        whole = helper.make_graph(
            self._nodes,
            "score",
            [helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ["B", "N"])],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
            self._weights,
        )
        self.model = helper.make_model(
            whole, ir_version=models[0].ir_version, opset_imports=models[0].opset_import
        )

    def _unpack(self, graphs: list[onnx.GraphProto]) -> dict[str, str]:
        """The node that holds each value which no stage produces."""
        produced = {"previous", *(graph.output[0].name for graph in graphs)}
        shapes: dict[str, list[int]] = {}  # without B
        for graph in graphs:
            timed = "previous" in _shapes(graph)  # a block's inputs have its own number of steps
            for name, (_, rows, width) in _shapes(graph).items():
                if name not in produced:
                    rows = self.steps if timed or rows == "T" else -1 if rows == "C" else rows
                    shapes[name] = [int(rows), int(width)]
        shapes["candidates"] = shapes.pop("candidates")
        self.width = shapes["candidates"][1]
        values, start = {}, 0
        for name, shape in shapes.items():
            stop = np.iinfo(np.int64).max if name == "candidates" else start + math.prod(shape)
            values[name] = self._node("Reshape", self._slice(INPUT, start, stop), self._constant([0, *shape]))
            self.starts[name], start = start, stop
        return values

    def _stage(self, graph: onnx.GraphProto, values: dict[str, str]) -> str:
        weights = {weight.name: self._constant(numpy_helper.to_array(weight)) for weight in graph.initializer}
        shapes = _shapes(graph)
        if "previous" not in shapes:
            return self._inline(graph, values | weights)
        # Zeros of shape [B, C, H], without a Shape operator, which would run on the host.
        zeros = np.zeros((self.width, int(shapes.pop("previous")[2])), np.float32)
        state, block = (
            self._node("MatMul", values["candidates"], self._constant(zeros)),
            shapes["attention"][1],
        )
        for start in range(0, self.steps, int(block)):
            steps = {name: self._slice(values[name], start, start + int(block)) for name in shapes}
            state = self._inline(graph, steps | weights | {"previous": state})
        return state

    def _inline(self, graph: onnx.GraphProto, given: dict[str, str]) -> str:
        """Copy the nodes under new names, and return the output's."""
        prefix, names = f"{next(self._numbers)}/", given | {"": ""}  # "" is an optional input, left out
        for original in graph.node:
            node = helper.make_node(
                original.op_type,
                [names[name] for name in original.input],
                [prefix + name for name in original.output],
            )
            node.attribute.extend(original.attribute)
            names.update(zip(original.output, node.output, strict=True))
            self._nodes.append(node)
        return names[graph.output[0].name]

    def _slice(self, value: str, start: int, stop: int) -> str:
        """Along axis 1."""
        return self._node("Slice", value, *(self._constant([number]) for number in (start, stop, 1)))

    def _node(self, operator: str, *inputs: str) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [name := str(next(self._numbers))]))
        return name

    def _constant(self, array: object) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(array), name := str(next(self._numbers))))
        return name


def _shapes(graph: onnx.GraphProto) -> dict[str, list[int | str]]:
    return {
        value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in graph.input
    }
