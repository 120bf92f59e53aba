"""Reading the fused kernels' weights from a bundle."""

from typing import Any

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.engines.weights import (
    AttentionWeights,
    EncoderWeights,
    EvolutionWeights,
    Floats,
    HeadWeights,
    Layer,
)


class StageWeights:
    """One stage's tensors, under the names that its torch module gives them."""

    def __init__(self, bundle: Bundle, stage: str) -> None:
        self.settings: dict[str, Any] = bundle.manifest.kernel[stage]
        self.tensors: dict[str, Floats] = {
            name.removeprefix(f"{stage}."): tensor
            for name, tensor in bundle.tensors("kernel").items()
            if name.startswith(f"{stage}.")
        }

    def linear(self, name: str, suffix: str = "") -> Layer:
        weight = self.tensors[f"{name}.weight{suffix}"]
        return Layer(weight, self.tensors.get(f"{name}.bias{suffix}", np.zeros(len(weight), np.float32)), 1)

    def tower(self) -> tuple[float, tuple[Layer, ...]]:
        """The slope after the first layer, which is summed in parts, and the layers that follow."""
        first, *slopes = self.settings["slopes"]
        return first, tuple(
            Layer(self.tensors[f"tower.{2 * at + 1}.weight"], self.tensors[f"tower.{2 * at + 1}.bias"], slope)
            for at, slope in enumerate([*slopes, 1.0])
        )


def encoder_weights(bundle: Bundle) -> EncoderWeights:
    encode, attend, evolve = (StageWeights(bundle, name) for name in ("encode", "attend", "evolve"))
    scan, drive = evolve.settings["variant"] == "scan", evolve.linear("input")
    readers = {"drive": drive if scan else Layer.without_bias(drive.weight)}
    if "step.weight" in attend.tensors:
        readers["offsets"] = attend.linear("step")
    elif narrowing(bundle) is None:
        readers["keys"] = attend.linear("key")
    profile = encode.linear("bias.layer")
    return EncoderWeights(
        input=encode.linear("extractor", "_ih_l0"),
        hidden=encode.linear("extractor", "_hh_l0"),
        readers=readers,
        scan=scan,
        profile=Layer(profile.weight[:, : encode.settings["profile_width"]], profile.bias, 1),
        taste=encode.linear("taste.step") if "taste.fading" in encode.tensors else None,
        fading=encode.settings["fading"],
    )


def narrowing(bundle: Bundle) -> Layer | None:
    """W' [S, D], where bilinear attention is cheaper as `h . (W'q)` and the encoder's kernel can give h."""
    key = StageWeights(bundle, "attend").tensors.get("key.weight")
    if key is None or key.shape[1] >= len(key) or "encode" not in bundle.manifest.kernel:
        return None
    return Layer.without_bias(key.T)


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
