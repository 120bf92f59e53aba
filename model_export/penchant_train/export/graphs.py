"""A network's two functions as ONNX graphs, and its hot loop's weights for the fused kernels."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from penchant.bundles.bundle import Cost, Stage
from penchant_train.models.attention import BilinearAttention, MlpAttention, Pool
from penchant_train.models.dien import Dien
from penchant_train.models.evolution import Evolution, Scan
from penchant_train.models.heads import InterestHead, Tower
from penchant_train.models.network import AXES, STAGE_OUTPUTS, Network, Values, inputs_of

BLOCK = 10  # steps of the evolution that one graph unrolls; engines call it as often as a history needs
OPSET = 17


def for_serving(network: Network) -> Network:
    """A copy with weight norm folded, and LeakyReLU for PReLU: the same function, and much faster in ONNX."""
    network = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    for module in list(network.modules()):
        if parametrize.is_parametrized(module):
            # A copy shares its generated class with the original, and folding deletes from that class.
            module.__class__ = type(type(module).__name__, type(module).__bases__, dict(vars(type(module))))
            parametrize.remove_parametrizations(module, "weight")
        for name, child in module.named_children():
            if isinstance(child, nn.PReLU) and child.num_parameters == 1:
                setattr(module, name, nn.LeakyReLU(child.weight.item()))
    return network


def export_graphs(network: Network, width: int, candidate_width: int, profile_width: int) -> dict[str, bytes]:
    """By stage, in the order in which they run. B, T and C stay free, and P is 1."""
    users, candidates = 2, 3
    inputs = {
        "history": torch.zeros(users, BLOCK, width),
        "length": torch.full((users, 1), BLOCK),
        "profile": torch.zeros(users, 1, profile_width),
    }
    state = network.encode(**inputs)
    values = network.trace(state, torch.zeros(users, candidates, candidate_width))
    if "evolve" in network.stages:
        values["previous"] = values["interest"].clone()
    graphs, needed = {}, set[str]()
    for name, stage in network.stages.items():
        output = STAGE_OUTPUTS[name]
        free = "BC" if name == "evolve" else "BTC"
        graphs[name] = _export(stage, stage, inputs_of(stage, values), [output], free)
        needed.update(value.name for value in onnx.load_from_string(graphs[name]).graph.input)
    outputs = [name for name in state if name in needed]
    return {"encode": _export(network, network.encode, inputs, outputs, "BT"), **graphs}


class _Call(nn.Module):
    """The exporter wants a module whose tensors go in and out by position."""

    def __init__(
        self, owner: nn.Module, function: Callable[..., Any], inputs: Sequence[str], outputs: Sequence[str]
    ):
        super().__init__()
        self.owner, self._call = owner, (function, inputs, outputs)

    def forward(self, *tensors: Tensor) -> Any:
        function, inputs, outputs = self._call
        result = function(**dict(zip(inputs, tensors, strict=True)))
        # A product, because an input that is passed straight on would lose its name.
        return result if isinstance(result, Tensor) else tuple(result[name] * 1 for name in outputs)


def _export(
    owner: nn.Module, function: Callable[..., Any], inputs: Values, outputs: list[str], free: str
) -> bytes:
    axes = {
        name: {at: axis for at, axis in enumerate(AXES[name]) if axis in free} for name in [*inputs, *outputs]
    }
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter takes milliseconds, and the newer one seconds. The probes check its work.
        torch.onnx.export(
            _Call(owner, function, list(inputs), outputs).eval(),
            tuple(inputs.values()),
            graph,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return graph.getvalue()


def cost_of(network: Network, candidate_width: int) -> Cost:
    """Each weight is one multiply-add, for every step, candidate or pair that its stage visits."""
    sizes = {name: _size(stage) for name, stage in network.stages.items()}
    head = sizes.pop("head")
    per_pair = sum(candidate_width + size for size in sizes.values())
    for module in network.stages.modules():
        if isinstance(module, BilinearAttention):
            per_pair -= _size(module.key)
        elif isinstance(module, MlpAttention):
            per_pair -= _size(module.step) + _size(module.query)
        elif isinstance(module, Evolution):
            per_pair -= _size(module.input)
        elif isinstance(module, Scan):  # it has no weights for a pair, but two multiply-adds a unit
            per_pair += module.input.out_features - _size(module.input)
    return Cost(
        per_step=_size(network) - head - per_pair, per_candidate=head + candidate_width, per_pair=per_pair
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def stages_of(network: Network) -> tuple[tuple[Stage, ...], dict[str, np.ndarray]]:
    """The manifest's stages, and by `stage.name` the weights of those that a fused kernel can take over."""
    stages = [_describe(name, module) for name, module in network.stages.items()]
    if not any(stage.kernel for stage in stages[:-1]):  # the kernels' head needs an interest per candidate
        stages[-1].kernel = None
    weights = {
        f"{stage.name}.{name}": weight.numpy()
        for stage in stages
        if stage.kernel
        for name, weight in network.stages[stage.name].state_dict().items()
    }
    # Only kernels can read what the encoder's kernel gives.
    if type(network) is not Dien or not all(stage.kernel for stage in stages):
        return (Stage(name="encode"), *stages), weights
    fading = network.taste.power().item() if network.taste else 0.0
    settings = {"profile_width": network.bias.profile_width, "fading": fading}
    own = {name: weight for name, weight in network.state_dict().items() if not name.startswith("stages.")}
    weights |= {f"encode.{name}": weight.numpy() for name, weight in own.items()}
    return (Stage(name="encode", type="gru_encoder", kernel=settings), *stages), weights


def _describe(name: str, module: nn.Module) -> Stage:
    match module:
        case BilinearAttention():
            return Stage(name=name, type="bilinear_attention", kernel={"softmax": module.softmax})
        case MlpAttention():
            return Stage(name=name, type="mlp_attention", kernel=_tower(module.tower, softmax=module.softmax))
        case Evolution():
            return Stage(name=name, type="recurrence", kernel={"variant": module.variant})
        case Scan():
            return Stage(name=name, type="scan", kernel={"variant": "scan"})
        case Pool():
            return Stage(name=name, type="pool")
        case InterestHead():
            return Stage(name=name, type="interest_head", kernel=_tower(module.tower))
    return Stage(name=name)


def _tower(tower: Tower, **settings: Any) -> dict[str, Any] | None:
    """None if any activation is of a kind that the kernels lack."""
    activations = list(tower)[::2]
    slopes = [layer.negative_slope for layer in activations if isinstance(layer, nn.LeakyReLU)]
    return settings | {"slopes": slopes} if len(slopes) == len(activations) else None
