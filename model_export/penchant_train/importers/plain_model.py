"""DIEN as tutorials write it: one row per candidate, and a Python loop over the steps.

Its `state_dict` is the `plain` checkpoint layout, less the auxiliary network that only training reads.
N is the number of rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class PlainDien(nn.Module):
    """User rows are 0 to `users - 1`. Item rows are 1 to `items`, because row 0 is padding."""

    def __init__(
        self,
        users: int,
        items: int,
        width: int = 32,
        *,
        user_width: int | None = None,
        state_width: int | None = None,
        attention_layers: Sequence[int] = (80, 40),
        head_layers: Sequence[int] = (128, 64),
    ) -> None:
        super().__init__()
        user_width, state_width = user_width or width, state_width or width
        self.user_embedding = nn.Embedding(users, user_width)
        self.item_embedding = nn.Embedding(items + 1, width, padding_idx=0)
        self.extractor = PlainExtractor(width)
        self.attention = PlainAttention(width, attention_layers)
        self.evolution = PlainEvolution(width, state_width)
        self.predictor = _network(user_width + width + state_width, *head_layers)

    def forward(self, user: Tensor, history: Tensor, length: Tensor, candidate: Tensor) -> Tensor:
        """user, length, candidate: [N]; history: [N, T], oldest first, padded on the right -> logits [N]"""
        valid = torch.arange(history.shape[1], device=history.device) < length.unsqueeze(1)
        query = self.item_embedding(candidate)
        steps = self.extractor(self.item_embedding(history))
        interest = self.evolution(steps, self.attention(steps, query, valid))
        return self.predictor(torch.cat([self.user_embedding(user), query, interest], 1)).squeeze(1)


class PlainExtractor(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, items: Tensor) -> Tensor:
        """[N, T, D] -> [N, T, D]"""
        states = [torch.zeros_like(items[:, 0])]
        for item in items.unbind(1):
            states.append(self.cell(item, states[-1]))
        return torch.stack(states[1:], 1)


class PlainAttention(nn.Module):
    def __init__(self, width: int, layers: Sequence[int]) -> None:
        super().__init__()
        self.network = _network(4 * width, *layers)

    def forward(self, steps: Tensor, query: Tensor, valid: Tensor) -> Tensor:
        """steps: [N, T, D]; query: [N, D]; valid: [N, T] -> [N, T], zero where not valid"""
        query = query.unsqueeze(1).expand_as(steps)
        pairs = torch.cat([steps, query, steps - query, steps * query], 2)
        scores = self.network(pairs.flatten(0, 1)).reshape(valid.shape)
        return scores.masked_fill(~valid, -1e30).softmax(1) * valid


class PlainAugruCell(nn.Module):
    def __init__(self, width: int, state_width: int) -> None:
        super().__init__()
        self.input_linear = nn.Linear(width, 3 * state_width)
        self.hidden_linear = nn.Linear(state_width, 3 * state_width)

    def forward(self, step: Tensor, state: Tensor, attention: Tensor) -> Tensor:
        """step: [N, D]; state: [N, H]; attention: [N, 1] -> [N, H]"""
        input_r, input_u, input_n = self.input_linear(step).split(self.hidden_linear.in_features, 1)
        hidden_r, hidden_u, hidden_n = self.hidden_linear(state).split(self.hidden_linear.in_features, 1)
        new = torch.tanh(input_n + torch.sigmoid(input_r + hidden_r) * hidden_n)
        return state + attention * torch.sigmoid(input_u + hidden_u) * (new - state)


class PlainEvolution(nn.Module):
    def __init__(self, width: int, state_width: int) -> None:
        super().__init__()
        self.cell = PlainAugruCell(width, state_width)

    def forward(self, steps: Tensor, attention: Tensor) -> Tensor:
        """steps: [N, T, D]; attention: [N, T] -> [N, H]"""
        state = steps.new_zeros(steps.shape[0], self.cell.hidden_linear.in_features)
        for step, weight in zip(steps.unbind(1), attention.unsqueeze(2).unbind(1), strict=True):
            state = self.cell(step, state, weight)
        return state


def _network(inputs: int, first: int, second: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, first), nn.PReLU(), nn.Linear(first, second), nn.PReLU(), nn.Linear(second, 1)
    )
