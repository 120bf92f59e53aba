"""ONNX Runtime's CUDA provider, for every kind of model. The same code runs on its CPU provider in tests."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from penchant.bundle import Bundle
from penchant.engines.base import Engine, Scored
from penchant.engines.cuda.batching import Batcher, on_device_thread
from penchant.engines.cuda.bound import BoundGraph, Buffers, open_session
from penchant.engines.cuda.buckets import CANDIDATES, Buckets, Shape
from penchant.engines.cuda.driver import as_device_faults

WARM_UP_RUNS = 3  # ONNX Runtime allocates in its first runs of a shape, and captures the one after

Values = dict[str, np.ndarray]  # one user's, without the axis B
Graphs = dict[str, BoundGraph]  # by stage
Result = TypeVar("Result")


class Call(NamedTuple):
    values: Values
    steps: int
    candidates: int = 1
    explain: bool = False


class BucketedEngine(Engine):
    name = "onnx"

    def __init__(self, bundle: Bundle, device: str = "cuda", candidates: Sequence[int] = CANDIDATES) -> None:
        self.device = device
        longest = bundle.manifest.history.length
        stages = [stage.name for stage in bundle.manifest.stages[1:]]
        self._reads_history = "attend" in stages
        self._buckets = Buckets(longest if self._reads_history else 0, candidates)
        # Not captured: the encoder has a GRU or works out its masks from shapes, partly on the host.
        self._encode = _Stages(bundle, ["encode"], device, Buckets(longest, [1]), _encode, False).batcher()
        self.batcher = _Stages(bundle, stages, device, self._buckets, _score, True).batcher()

    def encode(self, history: np.ndarray, profile: np.ndarray) -> Call:
        inputs = {"history": history, "length": np.array([len(history)]), "profile": profile[None]}
        return Call(self._encode(Call(inputs, len(history))), len(history) if self._reads_history else 0)

    def tile(self, steps: int) -> int:
        return self._buckets.most_candidates(steps if self._reads_history else 0)

    def score(self, state: Call, candidates: np.ndarray, explain: bool) -> Scored:
        return self.batcher(
            Call(state.values | {"candidates": candidates}, state.steps, len(candidates), explain)
        )


class _Stages(Generic[Result]):
    """Some stages, bound and warmed up at every shape, and the function that runs a batch through them."""

    def __init__(
        self,
        bundle: Bundle,
        stages: Sequence[str],
        device: str,
        buckets: Buckets,
        run: Callable[[Graphs, list[Call]], list[Result]],
        capture: bool,
    ) -> None:
        self._device, self._buckets, self._run = device, buckets, run
        self._sessions = {
            stage: on_device_thread(partial(open_session, bundle.graph(stage), device, capture))
            for stage in stages
        }
        self._graphs: dict[Shape | None, Graphs] = {}
        # Largest first, so that the rest fit the memory that it leaves. Other models run between shapes.
        for shape in sorted(buckets.shapes, key=lambda at: -at.B * max(at.T, 1) * at.C):
            on_device_thread(partial(self._bind, shape))

    def batcher(self) -> Batcher[Call, Result]:
        return Batcher(self._launch, lambda calls: self._shape_for(calls) is not None)

    def _bind(self, shape: Shape) -> None:
        buffers, number = Buffers(shape, self._device), len(self._graphs) + 1
        graphs = {stage: BoundGraph(session, buffers, number) for stage, session in self._sessions.items()}
        for graph in list(graphs.values()) * WARM_UP_RUNS:
            graph.run()
        self._graphs[shape] = graphs

    def _shape_for(self, calls: list[Call]) -> Shape | None:
        steps, candidates = max(call.steps for call in calls), max(call.candidates for call in calls)
        return self._buckets.holding(len(calls), steps, candidates)

    def _launch(self, calls: list[Call]) -> list[Result]:
        with as_device_faults():
            return self._run(self._graphs[self._shape_for(calls)], calls)


def _encode(graphs: Graphs, calls: list[Call]) -> list[Values]:
    encoder = graphs["encode"]
    for name in encoder.inputs:
        encoder.write(name, [call.values[name] for call in calls])
    encoder.run()
    outputs = {name: encoder.read(name) for name in encoder.outputs}
    # A value has a row for each step or one in all, and an empty history keeps one step that is not valid.
    return [
        {name: batch[user, : max(call.steps, 1)] for name, batch in outputs.items()}
        for user, call in enumerate(calls)
    ]


def _score(graphs: Graphs, calls: list[Call]) -> list[Scored]:
    written: set[str] = set()
    attention = None
    for stage, graph in graphs.items():
        if stage == "evolve":
            attention = graphs["attend"].read("attention")
            _evolve(graph, calls, attention)
            continue
        for name in graph.inputs.keys() & calls[0].values.keys() - written:
            graph.write(name, [call.values[name] for call in calls])
            written.add(name)
        graph.run()
    if attention is None and "attend" in graphs and any(call.explain for call in calls):
        attention = graphs["attend"].read("attention")
    logits = graphs["head"].read("logits")
    return [
        Scored(
            logits[user, : call.candidates],
            None if attention is None else attention[user, : call.steps, : call.candidates].T,
        )
        for user, call in enumerate(calls)
    ]


def _evolve(block: BoundGraph, calls: list[Call], attention: np.ndarray) -> None:
    """Replay one unrolled block as often as the longest history needs. attention: [B, T, C]

    A block's steps are not contiguous in a batch, so they pass through the host. The state never does.
    """
    size = block.inputs["drive"].shape()[1]
    timed = [call.values | {"attention": attention[user]} for user, call in enumerate(calls)]
    block.write("previous", [])
    for start in range(0, max(call.steps for call in calls), size):
        for name in block.inputs.keys() - {"previous"}:
            block.write(name, [values[name][start : start + size] for values in timed])
        block.run()
