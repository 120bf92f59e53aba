"""The ONNX Runtime engine for the CPU: each stage is one graph, fed by the stages before it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from penchant.bundles.bundle import Bundle, Cost, Stage
from penchant.engines.base import Engine, Scored
from penchant.engines.graphs import Graph

Values = dict[str, np.ndarray]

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
        self._encode, *self._stages = (graph_runner(bundle, stage) for stage in bundle.manifest.stages)

    def encode(self, history: np.ndarray, profile: np.ndarray) -> State:
        return State(len(history), self._encode(encoder_inputs(history, profile)))

    def tile(self, steps: int) -> int:
        return tile_for(self._cost, steps)

    def score(self, state: State, candidates: np.ndarray, explain: bool) -> Scored:
        values = {**state.values, "candidates": candidates[None]}
        for stage in self._stages:
            values |= stage(values)
        attention = values.get("attention")
        return Scored(values["logits"][0], None if attention is None else attention[0, : state.steps].T)


def encoder_inputs(history: np.ndarray, profile: np.ndarray) -> Values:
    steps = len(history)
    if not steps:
        history = np.zeros((1, history.shape[1]), np.float32)  # a GRU needs a step, even a masked one
    return {"history": history[None], "length": np.array([[steps]]), "profile": profile[None, None]}


def tile_for(cost: Cost, steps: int) -> int:
    if cost.per_pair:
        return min(512, max(64, TILE_PAIRS // max(steps, 1) // 64 * 64))
    return max(512, TILE_MULTIPLY_ADDS // cost.per_candidate)


def graph_runner(bundle: Bundle, stage: Stage) -> Callable[[Values], Values]:
    graph = Graph(bundle.graph(stage.name))
    return partial(RUNNERS[stage.type], graph) if stage.type in RUNNERS else graph


def _in_pieces(graph: Graph, values: Values) -> Values:
    """Call an attention network on a few candidates at a time."""
    candidates = values["candidates"]
    size = max(16, ATTENTION_PAIRS // values["valid"].shape[1])
    pieces = [
        graph({**values, "candidates": candidates[:, start : start + size]})["attention"]
        for start in range(0, candidates.shape[1], size)
    ]
    return {"attention": np.concatenate(pieces, axis=2)}


def _in_blocks(block: Graph, values: Values) -> Values:
    """Call one unrolled block again and again, so that cost follows the real history's length."""
    timed = {name: values[name] for name in block.shapes if name != "previous"}  # each [1, T, ...]
    size = block.shapes["attention"][1]
    interest = np.zeros((1, values["candidates"].shape[1], block.shapes["previous"][2]), np.float32)
    for start in range(0, values["attention"].shape[1], size):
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


# The types of stage whose graph is called more than once.
RUNNERS = {"mlp_attention": _in_pieces, "recurrence": _in_blocks, "scan": _in_blocks}
