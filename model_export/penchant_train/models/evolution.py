"""The GRU that attention steers: DIEN's serial, per-candidate loop."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn

from penchant_train.models.network import Values


class Evolution(nn.Module):
    """Gates are stacked r, u, n. Here u weights the new value, the opposite of torch's own GRU."""

    def __init__(self, width: int, state_width: int, variant: Literal["augru", "agru", "aigru"]) -> None:
        super().__init__()
        self.variant = variant
        self.input = nn.Linear(width, 3 * state_width)
        self.hidden = nn.Linear(state_width, 3 * state_width)

    def prepare(self, steps: Tensor) -> Values:
        """steps: [B, T, D]. The bias is added later, because AIGRU scales the input alone."""
        return {"drive": steps @ self.input.weight.T}

    def forward(
        self, attention: Tensor, valid: Tensor, drive: Tensor, previous: Tensor | None = None
    ) -> Tensor:
        """attention: [B, T, C]; valid: [B, T, P]; drive: [B, T, 3H]; previous: [B, C, H] -> [B, C, H]"""
        *_, last = self.states(attention, valid, drive, previous)
        return last

    def states(
        self, attention: Tensor, valid: Tensor, drive: Tensor, previous: Tensor | None = None
    ) -> Iterator[Tensor]:
        """The state after each step."""
        width = self.hidden.in_features
        state = drive.new_zeros(*attention.shape[::2], width) if previous is None else previous
        # Gate by gate, so that every operand is contiguous.
        recurrent = [weight.T for weight in self.hidden.weight.split(width)]
        bias_r, bias_u, bias_n = self.input.bias.split(width)
        own_r, own_u, own_n = self.hidden.bias.split(width)
        biases = bias_r + own_r, bias_u + own_u, bias_n
        scaled = self.variant == "aigru"
        drives = drive.split(width, 2) if scaled else (drive + torch.cat(biases)).split(width, 2)
        weights, visible = (part.transpose(1, 2).split(1, 2) for part in (attention, valid))  # each [B, C, 1]
        for weight, seen, *inputs in zip(
            weights, visible, *(gate.split(1, 1) for gate in drives), strict=True
        ):
            if scaled:
                inputs = [weight * gate + bias for gate, bias in zip(inputs, biases, strict=True)]
            into_r, into_u, into_n = inputs
            reset = torch.sigmoid(state @ recurrent[0] + into_r)
            new = torch.tanh(reset * (state @ recurrent[2] + own_n) + into_n)
            gate = seen if scaled else weight
            if self.variant != "agru":
                gate = gate * torch.sigmoid(state @ recurrent[1] + into_u)
            state = state + gate * (new - state)
            yield state
