"""Reading the fused kernels' weights from a bundle."""

from typing import Any

from penchant.bundle import Bundle
from penchant.engines.weights import AttentionWeights, EvolutionWeights, Floats, HeadWeights, Layer


class StageWeights:
    """One stage's tensors, under the names that its torch module gives them."""

    def __init__(self, bundle: Bundle, stage: str) -> None:
        self.settings: dict[str, Any] = bundle.manifest.kernel[stage]
        self.tensors: dict[str, Floats] = {
            name.removeprefix(f"{stage}."): tensor
            for name, tensor in bundle.tensors("kernel").items()
            if name.startswith(f"{stage}.")
        }

    def tower(self) -> tuple[float, tuple[Layer, ...]]:
        """The slope after the first layer, which is summed in parts, and the layers that follow."""
        first, *slopes = self.settings["slopes"]
        return first, tuple(
            Layer(self.tensors[f"tower.{2 * at + 1}.weight"], self.tensors[f"tower.{2 * at + 1}.bias"], slope)
            for at, slope in enumerate([*slopes, 1.0])
        )


def attention_weights(bundle: Bundle) -> AttentionWeights:
    stage = StageWeights(bundle, "attend")
    if "slopes" not in stage.settings:
        return AttentionWeights(stage.settings["softmax"])
    query, product = stage.tensors["query.weight"], stage.tensors["product.weight"]
    return AttentionWeights(stage.settings["softmax"], query, product, *stage.tower())


def evolution_weights(bundle: Bundle) -> EvolutionWeights:
    stage = StageWeights(bundle, "evolve")
    tensors = (stage.tensors[name] for name in ("input.bias", "hidden.weight", "hidden.bias"))
    return EvolutionWeights(stage.settings["variant"], *tensors)


def head_weights(bundle: Bundle) -> HeadWeights:
    stage = StageWeights(bundle, "head")
    candidate, interest = stage.tensors["candidate.weight"], stage.tensors["interest.weight"]
    product, lift = stage.tensors.get("product.weight"), stage.tensors.get("lift.weight")
    return HeadWeights(candidate, interest, product, lift, *stage.tower())
