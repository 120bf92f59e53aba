"""The fused CPU engine: a kernel for each stage that has one, and ONNX Runtime for any other."""

from collections.abc import Callable

import numpy as np

from penchant.bundles.bundle import Bundle, Stage
from penchant.engines import cpu_kernel, stage_weights
from penchant.engines.base import Engine, Scored
from penchant.engines.onnx import State, Values, encoder_inputs, graph_runner, tile_for

# It adds its results to the values so far, which here have no axis B. The number is the history's length.
Runner = Callable[[Values, int], None]

ROUNDED = {"mlp_attention", "recurrence"}  # the types of stage that the fast precision speeds up


class FusedEngine(Engine):
    name = "fused"
    device = "cpu"

    def __init__(self, bundle: Bundle) -> None:
        self._cost, fast = bundle.manifest.cost, self.precision == "fast"
        encoder, *stages = bundle.manifest.stages
        self._encode = _gru_encoder(bundle) if encoder.kernel else _graph_encoder(bundle, encoder)
        self._stages = [
            KERNELS[stage.type](bundle, fast) if stage.kernel else _graph(bundle, stage) for stage in stages
        ]

    def encode(self, history: np.ndarray, profile: np.ndarray) -> State:
        return State(len(history), self._encode(history, profile[None]))

    def tile(self, steps: int) -> int:
        return tile_for(self._cost, steps)

    def score(self, state: State, candidates: np.ndarray, explain: bool) -> Scored:
        steps, values = state
        values = {**values, "candidates": candidates}
        for stage in self._stages:
            stage(values, steps)
        return Scored(values["logits"], values["attention"][:steps].T if explain else None)


class FastEngine(FusedEngine):
    precision = "fast"


def why_not_fast(bundle: Bundle) -> str | None:
    if not any(stage.kernel and stage.type in ROUNDED for stage in bundle.manifest.stages):
        return "this model has no attention network or AUGRU in a kernel, and nothing else would gain"
    return None if cpu_kernel.INTEGER_PRODUCTS else "this CPU has no VNNI instructions"


def _gru_encoder(bundle: Bundle) -> Callable[[np.ndarray, np.ndarray], Values]:
    return cpu_kernel.EncoderKernel(stage_weights.encoder_weights(bundle), bundle.manifest.history.length)


def _graph_encoder(bundle: Bundle, stage: Stage) -> Callable[[np.ndarray, np.ndarray], Values]:
    graph = graph_runner(bundle, stage)
    return lambda history, profile: _first(graph(encoder_inputs(history, profile[0])))


def _graph(bundle: Bundle, stage: Stage) -> Runner:
    graph = graph_runner(bundle, stage)
    return lambda values, _: values.update(
        _first(graph({name: value[None] for name, value in values.items()}))
    )


def _first(batch: Values) -> Values:
    return {name: value[0] for name, value in batch.items()}


def _attention(bundle: Bundle, fast: bool) -> Runner:
    weights, narrowing = stage_weights.attention_weights(bundle), stage_weights.narrowing(bundle)
    kernel = cpu_kernel.AttentionKernel(weights, fast)
    narrow = None if narrowing is None else cpu_kernel.DenseKernel(narrowing)

    def attend(values: Values, steps: int) -> None:
        candidates = values["candidates"]
        if not steps:  # a graph's encoder still gives one step, which is not valid
            values["attention"] = np.zeros((1, len(candidates)), np.float32)
        elif steps == 1 and weights.softmax:
            values["attention"] = np.empty((1, len(candidates)), np.float32)
            values["attention"].fill(1)
        else:
            queries = narrow(candidates) if narrow else candidates
            values["attention"] = kernel(values["keys"], values.get("offsets"), queries)

    return attend


def _evolution(
    bundle: Bundle, kernel: cpu_kernel.EvolutionKernel | cpu_kernel.ScanKernel, gates: int
) -> Runner:
    for_kernel = "head" in bundle.manifest.kernel  # which skips an interest that has no columns

    def evolve(values: Values, steps: int) -> None:
        drive, candidates = values["drive"], values["candidates"]
        if steps:
            values["interest"] = kernel(drive, values["attention"])
        else:
            width = 0 if for_kernel else drive.shape[1] // gates
            values["interest"] = np.zeros((len(candidates), width), np.float32)

    return evolve


def _recurrence(bundle: Bundle, fast: bool) -> Runner:
    return _evolution(
        bundle, cpu_kernel.EvolutionKernel(stage_weights.evolution_weights(bundle), fast), gates=3
    )


def _scan(bundle: Bundle, _: bool) -> Runner:
    return _evolution(bundle, cpu_kernel.ScanKernel(), gates=2)


def _head(bundle: Bundle, _: bool) -> Runner:
    kernel = cpu_kernel.HeadKernel(stage_weights.head_weights(bundle))

    def head(values: Values, _: int) -> None:
        values["logits"] = kernel(
            values["candidates"], values["interest"], values["bias"], values.get("taste")
        )

    return head


# By a stage's type. Each is given the bundle, and whether the precision is fast.
KERNELS: dict[str, Callable[[Bundle, bool], Runner]] = {
    "bilinear_attention": _attention,
    "mlp_attention": _attention,
    "recurrence": _recurrence,
    "scan": _scan,
    "interest_head": _head,
}
