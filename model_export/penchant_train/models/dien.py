"""DIEN (Zhou et al., 2019) and its forerunner DIN: models that read the history once per candidate."""

import torch
from torch import Tensor, nn

from penchant_train.models.attention import BilinearAttention, MlpAttention, Pool
from penchant_train.models.evolution import Evolution
from penchant_train.models.heads import InterestHead, ProfileBias
from penchant_train.models.network import Network, Values, ages, mean, newest, valid_steps
from penchant_train.recipe import Recipe


class InterestNetwork(Network):
    """What the two share: a head over the candidate, an interest and the user's general taste."""

    def __init__(self, recipe: Recipe, profile_width: int, state_width: int, stages: dict[str, nn.Module]):
        super().__init__()
        head = InterestHead(recipe.width, state_width, recipe.head_layers, recipe.products)
        self.stages = nn.ModuleDict(stages | {"head": head})
        self.bias = ProfileBias(profile_width, recipe.head_layers[0])
        self.taste = nn.Linear(3 * recipe.width, recipe.width) if recipe.products else None

    def summarise(self, history: Tensor, steps: Tensor, length: Tensor, profile: Tensor) -> Values:
        """history, steps: [B, T, D], the items and what the model has made of them."""
        age = ages(history, length)
        state = {
            "valid": valid_steps(age, history),
            "bias": self.bias(profile, length),
            "taste": newest(steps, age),
        }
        if self.taste:
            state["taste"] = self.taste(
                torch.cat([state["taste"], newest(history, age), mean(history, age)], 2)
            )
        for stage in self.stages.values():
            if isinstance(stage, BilinearAttention | MlpAttention | Evolution):
                state |= stage.prepare(steps)
        return state


class Dien(InterestNetwork):
    """A GRU extracts interests, and a second one evolves them under the candidate's attention."""

    def __init__(self, recipe: Recipe, profile_width: int) -> None:
        stages: dict[str, nn.Module] = {}
        if recipe.evolution != "gru":
            stages["attend"] = attention_for(recipe, softmax=True)
            stages["evolve"] = Evolution(recipe.width, recipe.state_width, recipe.evolution)
        super().__init__(recipe, profile_width, recipe.state_width, stages)
        self.extractor = nn.GRU(recipe.width, recipe.width, batch_first=True)
        # Without attention the second GRU is the same for every candidate, so it runs in `encode`.
        self.evolver = None if stages else nn.GRU(recipe.width, recipe.state_width, batch_first=True)

    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        steps, _ = self.extractor(history)
        state = self.summarise(history, steps, length, profile)
        if self.evolver:
            state["summary"] = newest(self.evolver(steps)[0], ages(history, length))
        return state


class Din(InterestNetwork):
    """The history's items, summed under unnormalised attention. No step waits for another."""

    def __init__(self, recipe: Recipe, profile_width: int) -> None:
        stages = {"attend": attention_for(recipe, softmax=False), "pool": Pool()}
        super().__init__(recipe, profile_width, recipe.width, stages)

    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        return self.summarise(history, history, length, profile) | {"contents": history}


def attention_for(recipe: Recipe, softmax: bool) -> nn.Module:
    if recipe.attention == "mlp":
        return MlpAttention(recipe.width, recipe.attention_layers, softmax)
    return BilinearAttention(recipe.width, softmax)
