"""What every model is: `encode`, once per user, and `score`, per candidate.

Histories are padded on the right and read causally, so one pass over a window serves P readers, each of
whom has seen its first `length` steps. Training has a reader per target. Serving has one.
"""

import inspect
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

Values = dict[str, Tensor]

# The axes that vary among the values that pass between stages.
AXES = {
    **dict.fromkeys(("history", "keys", "offsets", "drive", "contents"), "BT"),
    **dict.fromkeys(("length", "profile", "bias", "taste", "summary"), "BP"),
    **dict.fromkeys(("candidates", "previous", "interest", "logits"), "BC"),
    "valid": "BTP",
    "attention": "BTC",
}
STAGE_OUTPUTS = {"attend": "attention", "evolve": "interest", "pool": "interest", "head": "logits"}
FADING = 0.8  # an item's initial weight is (1 + age) ** -FADING


class Network(nn.Module, ABC):
    """`stages` are the parts of `score`, in order. Each takes the values that its parameters name."""

    stages: nn.ModuleDict

    @abstractmethod
    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        """history: [B, T, D]; length: [B, P]; profile: [B, P, U], the user's vector and then the context's.

        A `taste` among the results, [B, P, D], is trained to match the next item's candidate vector.
        """

    def score(self, state: Values, candidates: Tensor) -> Tensor:
        """candidates: [B, C, D], for one reader or one each -> logits [B, C]"""
        return self.trace(state, candidates)["logits"]

    def trace(self, state: Values, candidates: Tensor) -> Values:
        """Every value on the way to the logits."""
        values = state | {"candidates": candidates}
        for name, stage in self.stages.items():
            values[STAGE_OUTPUTS[name]] = stage(**inputs_of(stage, values))
        return values


def inputs_of(stage: nn.Module, values: Values) -> Values:
    return {name: values[name] for name in inspect.signature(stage.forward).parameters if name in values}


def select_readers(state: Values, readers: Tensor) -> Values:
    """readers: [B, C], each candidate's place among the P readers."""

    def select(name: str, value: Tensor) -> Tensor:
        if "P" not in AXES[name]:
            return value
        axis = AXES[name].index("P")
        index = readers.unsqueeze(3 - axis)
        return value.gather(axis, index.expand(-1, *(-1 if i == axis else value.shape[i] for i in (1, 2))))

    return {name: select(name, value) for name, value in state.items()}


def ages(history: Tensor, length: Tensor) -> Tensor:
    """0 for a reader's newest step, counting up into the past; negative where it cannot see. [B, P, T]"""
    return length.unsqueeze(2) - 1 - torch.arange(history.shape[1], device=history.device)


def newest(steps: Tensor, age: Tensor) -> Tensor:
    """steps: [B, T, D] -> [B, P, D], zero for an empty history"""
    return (age == 0).to(steps.dtype) @ steps


def mean(steps: Tensor, age: Tensor) -> Tensor:
    """steps: [B, T, D] -> [B, P, D], zero for an empty history"""
    visible = (age >= 0).to(steps.dtype)
    return visible @ steps / visible.sum(2, keepdim=True).clamp(min=1)


def fading_sum(steps: Tensor, age: Tensor, power: Tensor | float = FADING) -> Tensor:
    """steps: [B, T, D] -> [B, P, D], under weights that fall by a power of age and have length 1"""
    places = age.to(steps.dtype).clamp(min=0) + 1
    weights = torch.exp(-power * places.log()) * (age >= 0)
    return weights / (weights * weights).sum(2, keepdim=True).clamp(min=1).sqrt() @ steps


def valid_steps(age: Tensor, like: Tensor) -> Tensor:
    """[B, T, P]"""
    return (age >= 0).to(like.dtype).transpose(1, 2)
