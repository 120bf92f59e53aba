"""Our reading of R-TCN (Xu and Niu, 2019): causal convolutions read the history once, all steps at a time."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from penchant_train.models.heads import InnerProductHead, ProfileBias
from penchant_train.models.network import Network, Values, ages, newest
from penchant_train.models.recipe import Recipe

KERNEL = 3
VERTICAL_SUMS = 4
# Training overrates a user's vector, which was fitted to the very events that it is asked to predict.
LONG_TERM_TRUST = 0.6


class CausalConvolution(nn.Module):
    """Depthwise, then pointwise. Padding comes after the real steps, so nothing of it can reach them."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.depthwise = nn.Parameter(torch.randn(width, KERNEL) / KERNEL**0.5)
        self.pointwise = weight_norm(nn.Conv1d(width, width, 1))

    def forward(self, steps: Tensor) -> Tensor:
        """[B, D, 1, T] -> [B, D, 1, T], because ONNX Runtime's fast convolutions are all 2-D."""
        # Only with its value spelled out does ONNX Runtime fold the padding into the convolution.
        past = functional.pad(steps, ((KERNEL - 1) * self.dilation, 0), value=0.0)
        if steps.is_cuda:  # cuDNN plans anew for each shape, which took 0.6 s a batch on an H100
            windows = past[:, :, 0].unfold(2, steps.shape[3], self.dilation)  # [B, D, KERNEL, T]
            mixed = (windows * self.depthwise.unsqueeze(2)).sum(2).transpose(1, 2)
            mixed = functional.linear(mixed, self.pointwise.weight[:, :, 0], self.pointwise.bias)
            return mixed.transpose(1, 2).unsqueeze(2)
        taps = self.depthwise[:, None, None]
        mixed = functional.conv2d(past, taps, dilation=(1, self.dilation), groups=len(taps))
        return functional.conv2d(mixed, self.pointwise.weight.unsqueeze(2), self.pointwise.bias)


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int, dilation: int, dropout: float) -> None:
        super().__init__()
        for _ in range(2):
            self.extend([CausalConvolution(width, dilation), nn.ReLU(), nn.Dropout2d(dropout)])

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def blocks_to_cover(steps: int) -> int:
    blocks = 1
    while 1 + 2 * (KERNEL - 1) * (2**blocks - 1) < steps:
        blocks += 1
    return blocks


class Rtcn(Network):
    """A candidate's vector is as wide as `[Z, P_u, 1]`: its last number is the item's bias."""

    def __init__(self, recipe: Recipe, profile_width: int) -> None:
        super().__init__()
        self.user_width = recipe.user_width
        self.horizontal = nn.Sequential(
            *(
                ResidualBlock(recipe.width, 2**block, recipe.dropout / 2)
                for block in range(blocks_to_cover(recipe.history_length))
            )
        )
        # Weights by age, starting as averages over ever longer spans.
        spans = torch.logspace(0.3, 1.7, VERTICAL_SUMS)
        decay = torch.exp(-torch.arange(recipe.history_length).unsqueeze(1) / spans)
        self.vertical = nn.Parameter(decay / decay.sum(0))
        self.join = nn.Linear((1 + VERTICAL_SUMS) * recipe.width, recipe.width)
        self.situation = ProfileBias(profile_width - recipe.user_width, recipe.width + 1)
        self.stages = nn.ModuleDict({"head": InnerProductHead()})

    def encode(self, history: Tensor, length: Tensor, profile: Tensor) -> Values:
        age = ages(history, length)
        convolved = self.horizontal(history.transpose(1, 2).unsqueeze(2))
        horizontal = newest(convolved[:, :, 0].transpose(1, 2), age)
        weights = functional.embedding(age.clamp(0, len(self.vertical) - 1), self.vertical)  # [B, P, T, V]
        weights = (weights * (age >= 0).unsqueeze(3)).transpose(2, 3)
        vertical = (weights.flatten(1, 2) @ history).reshape(*length.shape, -1)
        situation = self.situation(profile[:, :, self.user_width :], length)
        short_term = self.join(torch.cat([horizontal, vertical], 2)) + situation[:, :, 1:]
        bias = situation[:, :, :1]
        long_term = profile[:, :, : self.user_width] * (1.0 if self.training else LONG_TERM_TRUST)
        taste = torch.cat([short_term, long_term, torch.ones_like(bias)], 2)
        return {"taste": taste, "bias": bias}
