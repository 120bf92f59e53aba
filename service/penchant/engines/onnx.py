"""The ONNX Runtime engine for the CPU: each stage is one graph, fed by the stages before it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from penchant.bundle import Bundle
from penchant.engines.base import Engine, Scored
from penchant.engines.graphs import Graph

Values = dict[str, np.ndarray]
Stage = Callable[[Values], Values]

TILE_PAIRS = 128 * 1024  # of a history step and a candidate
TILE_MULTIPLY_ADDS = 16_000_000  # of the head
ATTENTION_PAIRS = 2048  # keeps an attention network's activations in the L2 cache


class State(NamedTuple):
    steps: int
    values: Values


class OnnxEngine(Engine):
    name = "onnx"
    device = "cpu"

    def __init__(self, bundle: Bundle) -> None:
        self._cost = bundle.manifest.cost
        self._encode = Graph(bundle.graph("encode"))
        self._stages = [self._stage(bundle, name) for name in bundle.manifest.stages[1:]]

    def encode(self, history: np.ndarray, profile: np.ndarray) -> State:
        steps = len(history)
        if not steps:
            history = np.zeros((1, history.shape[1]), np.float32)  # a GRU needs a step, even a masked one
        inputs = {"history": history[None], "length": np.array([[steps]]), "profile": profile[None, None]}
        return State(steps, self._encode(inputs))

    def tile(self, steps: int) -> int:
        if self._cost.per_pair:
            return min(512, max(64, TILE_PAIRS // max(steps, 1) // 64 * 64))
        return max(512, TILE_MULTIPLY_ADDS // self._cost.per_candidate)

    def score(self, state: State, candidates: np.ndarray, explain: bool) -> Scored:
        values = {**state.values, "candidates": candidates[None]}
        for stage in self._stages:
            values |= stage(values)
        attention = values.get("attention")
        return Scored(values["logits"][0], None if attention is None else attention[0, : state.steps].T)

    def _stage(self, bundle: Bundle, name: str) -> Stage:
        graph = Graph(bundle.graph(name))
        if name == "evolve":
            return lambda values: _evolve(graph, values)
        if name == "attend" and "offsets" in graph.shapes:
            return lambda values: _attend_in_pieces(graph, values)
        return graph


def _attend_in_pieces(graph: Graph, values: Values) -> Values:
    candidates = values["candidates"]
    size = max(16, ATTENTION_PAIRS // values["keys"].shape[1])
    pieces = [
        graph({**values, "candidates": candidates[:, start : start + size]})["attention"]
        for start in range(0, candidates.shape[1], size)
    ]
    return {"attention": np.concatenate(pieces, axis=2)}


def _evolve(block: Graph, values: Values) -> Values:
    """Call one unrolled block again and again, so that cost follows the real history's length."""
    _, size, gates = block.shapes["drive"]
    timed = {name: values[name] for name in block.shapes if name != "previous"}  # each [1, T, ...]
    interest = np.zeros((1, values["candidates"].shape[1], gates // 3), np.float32)
    for start in range(0, values["drive"].shape[1], size):
        steps = {name: _padded(array[:, start : start + size], size) for name, array in timed.items()}
        interest = block({**steps, "previous": interest})["interest"]
    return {"interest": interest}


def _padded(steps: np.ndarray, size: int) -> np.ndarray:
    """Steps of zeros are not valid and have no attention, so they leave the state as it is."""
    if steps.shape[1] == size:
        return steps
    padded = np.zeros((1, size, steps.shape[2]), np.float32)
    padded[:, : steps.shape[1]] = steps
    return padded
