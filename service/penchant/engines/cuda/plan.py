"""Where the GPU kernels find things: the weights in one array, and a launch's jobs in another."""

from typing import NamedTuple

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.engines.stage_weights import attention_weights, evolution_weights, head_weights
from penchant.engines.weights import Floats, Layer
from penchant.errors import UserError

# A thread has 255 registers, and a block 48 KiB of static shared memory.
WIDEST_STATE = 64  # a thread keeps three rows of the recurrent weights
ATTENTION_REGISTERS = 192  # a thread keeps its candidate and the attention network's second layer
WIDEST_HEAD = 1024  # a block keeps two layers of each of its candidates


class Blocks(NamedTuple):
    """The sizes of thread blocks. Any give the same scores, and the simulator needs small ones."""

    pairs: int = 128  # threads that share a step's attention weights
    each: int = 2  # candidates in each of those threads, as far as their registers allow
    lanes: int = 32  # a candidate has this many threads, or a multiple
    group: int = 4  # candidates that evolve side by side
    panel: int = 6144  # floats of attention weights in shared memory at a time


class PackedLayer(NamedTuple):
    """A layer's place among the weights. Its matrix is [inputs, outputs]."""

    inputs: int = 0
    outputs: int = 0
    matrix: int = 0
    bias: int = 0
    slope: int = 0


class KernelPlan(NamedTuple):
    """A model's widths and places. They are compiled into the kernels, so that loops unroll."""

    width: int  # D
    state_width: int  # H
    softmax: bool
    variant: str  # of the recurrence, or "scan" or "pool"
    fold: int  # the attention network's `query`, then its `product`, each [A1, D], then the slope
    attention: tuple[PackedLayer, ...]  # its layers after the first; none where attention is bilinear
    hidden: PackedLayer
    input_bias: int
    lift: PackedLayer  # has no outputs where the head has no products
    head: tuple[PackedLayer, ...]


class Entry(NamedTuple):
    """A job's sizes, and where its arrays start. The inbox opens with an entry for each job."""

    steps: int
    size: int  # C
    candidates: int  # [C, D]
    keys: int  # [D, T], so that threads on neighbouring steps read neighbouring floats
    offsets: int  # [T, A1]
    drive: int  # [T, 3H] for a recurrence, [T, 2H] for the scan, or the contents to pool, [T, H]
    bias: int  # [F]
    taste: int  # [D]
    logits: int  # [C], in the outbox
    attention: int  # [C, T], in the outbox


ENTRY = len(Entry._fields)


def plan_for(bundle: Bundle) -> tuple[KernelPlan, Floats]:
    """The plan and the weights. A model that the kernels cannot hold is declined."""
    manifest, packer = bundle.manifest, _Packer()
    types = {stage.type for stage in manifest.stages}
    if foreign := [stage.name for stage in manifest.stages[1:] if not stage.kernel and stage.type != "pool"]:
        raise UserError(f"the GPU kernel lacks an activation of the stage {foreign[0]!r}. Use --engine onnx")
    attention, head = attention_weights(bundle), head_weights(bundle)
    width, state_width = head.candidate.shape[1], head.interest.shape[1]
    variant, hidden, input_bias, fold = "scan" if "scan" in types else "pool", PackedLayer(), 0, 0
    if "recurrence" in types:
        evolution = evolution_weights(bundle)
        variant = evolution.variant
        hidden = packer.dense(Layer(evolution.hidden_weight, evolution.hidden_bias, 1))
        input_bias = packer.add(evolution.input_bias)
        _hold("a state", state_width, WIDEST_STATE)
    if attention.query is not None:
        fold = packer.add(attention.query, attention.product, attention.slope)
        later = sum(len(layer.bias) for layer in attention.layers[:-1])
        _hold("a candidate and attention's later layers", width + later, ATTENTION_REGISTERS)
    nothing = np.zeros(0, np.float32)  # the encoder supplies the biases of these two
    lift = PackedLayer() if head.lift is None else packer.dense(Layer(head.lift, nothing, 1))
    first = np.hstack([part for part in (head.candidate, head.interest, head.product) if part is not None])
    layers = tuple(map(packer.dense, (Layer(first, nothing, head.slope), *head.layers)))
    _hold("a layer of the head", max(layer.inputs for layer in layers), WIDEST_HEAD)
    network = tuple(map(packer.dense, attention.layers))
    plan = KernelPlan(
        width, state_width, attention.softmax, variant, fold, network, hidden, input_bias, lift, layers
    )
    return plan, np.concatenate(packer.parts)


def _hold(what: str, width: int, most: int) -> None:
    if width > most:
        raise UserError(f"the GPU kernel holds {what} up to {most} wide, not {width}. Use --engine onnx")


class _Packer:
    def __init__(self) -> None:
        self.parts: list[Floats] = []

    def add(self, *arrays: object) -> int:
        start = sum(map(len, self.parts))
        self.parts += [np.asarray(array, np.float32).ravel() for array in arrays]
        return start

    def dense(self, layer: Layer) -> PackedLayer:
        outputs, inputs = layer.weight.shape
        return PackedLayer(
            inputs, outputs, self.add(layer.weight.T), self.add(layer.bias), self.add(layer.slope)
        )
