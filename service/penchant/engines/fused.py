"""The fused CPU engine: the ONNX engine, with kernels in place of the stages that visit every pair."""

import numpy as np

from penchant.bundle import Bundle
from penchant.engines.cpu_kernel import Attention, Evolution
from penchant.engines.onnx import OnnxEngine, Stage, Values
from penchant.engines.stage_weights import attention_weights, evolution_weights


class FusedEngine(OnnxEngine):
    name = "fused"

    def _stage(self, bundle: Bundle, name: str) -> Stage:
        if name == "attend" and name in bundle.manifest.kernel:
            return _attend(Attention(attention_weights(bundle)))
        if name == "evolve" and name in bundle.manifest.kernel:
            return _evolve(Evolution(evolution_weights(bundle)))
        return super()._stage(bundle, name)


def _attend(kernel: Attention) -> Stage:
    def attend(values: Values) -> Values:
        candidates, offsets = values["candidates"][0], values.get("offsets")
        if not values["valid"][0, 0, 0]:  # the one step that stands in for an empty history
            return {"attention": np.zeros((1, 1, len(candidates)), np.float32)}
        return {
            "attention": kernel(values["keys"][0], None if offsets is None else offsets[0], candidates)[None]
        }

    return attend


def _evolve(kernel: Evolution) -> Stage:
    def evolve(values: Values) -> Values:
        steps = None if values["valid"][0, 0, 0] else 0
        return {"interest": kernel(values["drive"][0, :steps], values["attention"][0, :steps])[None]}

    return evolve
