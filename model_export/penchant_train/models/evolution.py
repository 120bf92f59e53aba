"""The cells that attention steers: DIEN's serial loop for each candidate, and a scan that replaces it."""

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


class Scan(nn.Module):
    """An AUGRU whose gates read the step and not the state: `s += a * (u * n - u * s)`.

    Its matrices and activations are then the user's alone, and the recurrence is linear in the state.
    """

    def __init__(self, width: int, state_width: int) -> None:
        super().__init__()
        self.input = nn.Linear(width, 2 * state_width)

    def prepare(self, steps: Tensor) -> Values:
        """steps: [B, T, D]. The drive is u and then u * n, [B, T, 2H]."""
        into_u, into_n = self.input(steps).split(self.input.out_features // 2, 2)
        update = into_u.sigmoid()
        return {"drive": torch.cat([update, update * into_n.tanh()], 2)}

    def forward(self, attention: Tensor, drive: Tensor, previous: Tensor | None = None) -> Tensor:
        """attention: [B, T, C], zero where not valid; drive: [B, T, 2H]; previous: [B, C, H] -> [B, C, H]

        A step is the map `s -> kept * s + added`. Two such maps make one, so each round halves the steps.
        """
        weight = attention.unsqueeze(3)
        update, value = drive.unsqueeze(2).split(self.input.out_features // 2, 3)
        kept, added = 1 - weight * update, weight * value
        steps = int(attention.shape[1])
        while steps > 1:
            if steps % 2:  # add a step that changes nothing
                kept = torch.cat([kept, torch.ones_like(kept[:, :1])], 1)
                added = torch.cat([added, torch.zeros_like(added[:, :1])], 1)
            steps = (steps + 1) // 2
            kept_first, kept_second = _in_pairs(kept, steps)
            added_first, added_second = _in_pairs(added, steps)
            kept, added = kept_first * kept_second, added_first * kept_second + added_second
        return added[:, 0] if previous is None else kept[:, 0] * previous + added[:, 0]


def _in_pairs(steps: Tensor, pairs: int) -> tuple[Tensor, ...]:
    """[B, 2 * pairs, C, H] -> the even steps and the odd ones"""
    return steps.reshape(-1, pairs, 2, *steps.shape[2:]).unbind(2)
