"""The fused CPU engine: the ONNX engine, with a kernel in place of each stage that has one."""

from collections.abc import Callable

import numpy as np

from penchant.bundle import Bundle, Stage
from penchant.engines.cpu_kernel import Attention, Evolution, Scan
from penchant.engines.onnx import OnnxEngine, Runner, Values
from penchant.engines.stage_weights import attention_weights, evolution_weights


class FusedEngine(OnnxEngine):
    name = "fused"

    def _runner(self, bundle: Bundle, stage: Stage) -> Runner:
        if stage.kernel is not None and stage.type in KERNELS:
            return KERNELS[stage.type](bundle)
        return super()._runner(bundle, stage)


def _attention(bundle: Bundle) -> Runner:
    kernel = Attention(attention_weights(bundle))

    def attend(values: Values) -> Values:
        candidates, offsets = values["candidates"][0], values.get("offsets")
        if not values["valid"][0, 0, 0]:  # the one step that stands in for an empty history
            return {"attention": np.zeros((1, 1, len(candidates)), np.float32)}
        return {
            "attention": kernel(values["keys"][0], None if offsets is None else offsets[0], candidates)[None]
        }

    return attend


def _evolution(kernel: Evolution | Scan) -> Runner:
    def evolve(values: Values) -> Values:
        steps = None if values["valid"][0, 0, 0] else 0
        return {"interest": kernel(values["drive"][0, :steps], values["attention"][0, :steps])[None]}

    return evolve


KERNELS: dict[str, Callable[[Bundle], Runner]] = {
    "bilinear_attention": _attention,
    "mlp_attention": _attention,
    "recurrence": lambda bundle: _evolution(Evolution(evolution_weights(bundle))),
    "scan": lambda bundle: _evolution(Scan()),
}
