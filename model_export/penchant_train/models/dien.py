"""DIEN (Zhou et al., 2019) and its forerunner DIN: models that read the history once per candidate."""

import torch
from torch import Tensor, nn

from penchant_train.models.attention import BilinearAttention, MlpAttention, Pool
from penchant_train.models.evolution import Evolution, Scan
from penchant_train.models.heads import InterestHead, ProfileBias
from penchant_train.models.network import FADING, Network, Values, ages, fading_sum, newest, valid_steps
from penchant_train.models.recipe import Recipe


class Taste(nn.Module):
    """What the user likes, whatever the candidate: their items, fading with age, and the newest step.

    The items go in as they are. A matrix applied to them overfits.
    """

    def __init__(self, width: int, step_width: int) -> None:
        super().__init__()
        self.fading = nn.Parameter(torch.zeros(()))
        self.step = nn.Linear(step_width, width)
        for parameter in self.step.parameters():
            parameter.data *= 0.1

    def power(self) -> Tensor:
        """An item's weight falls with this power of its age."""
        return FADING * self.fading.exp()

    def forward(self, history: Tensor, steps: Tensor, age: Tensor) -> Tensor:
        """history: [B, T, D]; steps: [B, T, step_width]; age: [B, P, T] -> [B, P, D]"""
        return fading_sum(history, age, self.power()) + self.step(newest(steps, age))


class InterestNetwork(Network):
    """What the two share: a head over the candidate, an interest and the user's taste."""

    def __init__(
        self,
        recipe: Recipe,
        profile_width: int,
        step_width: int,
        state_width: int,
        stages: dict[str, nn.Module],
    ) -> None:
        super().__init__()
        head = InterestHead(recipe.width, state_width, recipe.head_layers, recipe.products)
        self.stages = nn.ModuleDict(stages | {"head": head})
        self.bias = ProfileBias(profile_width, recipe.head_layers[0])
        self.taste = Taste(recipe.width, step_width) if recipe.products else None

    def summarise(self, history: Tensor, steps: Tensor, length: Tensor, profile: Tensor) -> Values:
        """history: [B, T, D]; steps: [B, T, step_width], what the model has made of the items."""
        age = ages(history, length)
        state = {
            "valid": valid_steps(age, history),
            "bias": self.bias(profile, length),
            "taste": self.taste(history, steps, age) if self.taste else newest(steps, age),
        }
        for stage in self.stages.values():
            if isinstance(stage, BilinearAttention | MlpAttention | Evolution | Scan):
                state |= stage.prepare(steps)
        return state


class Dien(InterestNetwork):
    """A GRU extracts interests, and a second one evolves them under the candidate's attention."""

    def __init__(self, recipe: Recipe, profile_width: int) -> None:
        # The extractor is as narrow as the state, unless it must be multiplied with items as it is.
        narrow = recipe.attention == "bilinear" and recipe.products
        step_width = recipe.state_width if narrow else recipe.width
        stages: dict[str, nn.Module] = {}
        if recipe.evolution != "gru":
            stages["attend"] = attention_for(recipe, step_width, softmax=True)
            widths = step_width, recipe.state_width
            stages["evolve"] = (
                Scan(*widths) if recipe.evolution == "scan" else Evolution(*widths, recipe.evolution)
            )
        super().__init__(recipe, profile_width, step_width, recipe.state_width, stages)
        self.extractor = nn.GRU(recipe.width, step_width, batch_first=True)
        # Without attention the second GRU is the same for every candidate, so it runs in `encode`.
        self.evolver = None if stages else nn.GRU(step_width, recipe.state_width, batch_first=True)

    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        steps, _ = self.extractor(history)
        state = self.summarise(history, steps, length, profile)
        if self.evolver:
            state["summary"] = newest(self.evolver(steps)[0], ages(history, length))
        return state


class Din(InterestNetwork):
    """The history's items, summed under unnormalised attention. No step waits for another."""

    def __init__(self, recipe: Recipe, profile_width: int) -> None:
        stages = {"attend": attention_for(recipe, recipe.width, softmax=False), "pool": Pool()}
        super().__init__(recipe, profile_width, recipe.width, recipe.width, stages)

    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        return self.summarise(history, history, length, profile) | {"contents": history}


def attention_for(recipe: Recipe, step_width: int, softmax: bool) -> nn.Module:
    if recipe.attention == "mlp":
        return MlpAttention(recipe.width, recipe.attention_layers, softmax)
    return BilinearAttention(step_width, recipe.width, softmax)
