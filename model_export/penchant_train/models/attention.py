"""How much each history step matters to each candidate. `prepare` does the user's share of the work."""

from collections.abc import Sequence

from torch import Tensor, nn

from penchant_train.models.heads import Tower
from penchant_train.models.network import Values

MASKED = -1e30  # finite, so that an empty history gives zeros and not NaN


def normalise(scores: Tensor, valid: Tensor, softmax: bool) -> Tensor:
    """scores: [B, T, C]; valid: [B, T, P] -> [B, T, C]"""
    return ((scores + (1 - valid) * MASKED).softmax(1) if softmax else scores) * valid


class BilinearAttention(nn.Module):
    """`h' W q`, as in the DIEN paper."""

    def __init__(self, step_width: int, width: int, softmax: bool) -> None:
        super().__init__()
        self.softmax = softmax
        self.key = nn.Linear(step_width, width, bias=False)

    def prepare(self, steps: Tensor) -> Values:
        """steps: [B, T, step_width]"""
        return {"keys": self.key(steps)}

    def forward(self, candidates: Tensor, valid: Tensor, keys: Tensor) -> Tensor:
        """candidates: [B, C, D]; valid: [B, T, P]; keys: [B, T, D] -> [B, T, C]"""
        return normalise(keys @ candidates.transpose(1, 2), valid, self.softmax)


class MlpAttention(nn.Module):
    """A network over `[h, q, h - q, h * q]`. Its first layer is linear, so `h - q` folds into the weights
    of h and q, and only `h * q` is left to multiply for each pair."""

    def __init__(self, width: int, layers: Sequence[int], softmax: bool) -> None:
        super().__init__()
        self.softmax = softmax
        self.step = nn.Linear(width, layers[0])
        self.query = nn.Linear(width, layers[0], bias=False)
        self.product = nn.Linear(width, layers[0], bias=False)
        self.tower = Tower(layers)

    def prepare(self, steps: Tensor) -> Values:
        """steps: [B, T, D]"""
        return {"keys": steps, "offsets": self.step(steps)}

    def forward(self, candidates: Tensor, valid: Tensor, keys: Tensor, offsets: Tensor) -> Tensor:
        """candidates: [B, C, D]; valid: [B, T, P]; keys: [B, T, D]; offsets: [B, T, A] -> [B, T, C]"""
        pairs = self.product(keys.unsqueeze(2) * candidates.unsqueeze(1))
        first = pairs + self.query(candidates).unsqueeze(1) + offsets.unsqueeze(2)
        return normalise(self.tower(first), valid, self.softmax)


class Pool(nn.Module):
    def forward(self, attention: Tensor, contents: Tensor) -> Tensor:
        """attention: [B, T, C]; contents: [B, T, H] -> their weighted sum, [B, C, H]"""
        return attention.transpose(1, 2) @ contents
