"""The last stage of every model, and the small networks inside it."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class Tower(nn.Sequential):
    """The rest of a network whose first layer was summed in parts: PReLU, Linear, ... down to one number."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        for inputs, outputs in pairwise([*widths, 1]):
            self.extend([nn.PReLU(), nn.Linear(inputs, outputs)])
        self._width = widths[0]

    def forward(self, input: Tensor) -> Tensor:
        """[..., widths[0]] -> [...]"""
        # As a matrix, so that ONNX Runtime fuses each product with its bias and activation.
        return super().forward(input.reshape(-1, self._width)).reshape(input.shape[:-1])


class ProfileBias(nn.Module):
    """The part of a head's first layer that reads the user and the context, of which there may be none."""

    def __init__(self, profile_width: int, width: int) -> None:
        super().__init__()
        self.layer = nn.Linear(max(profile_width, 1), width)
        self.profile_width = profile_width

    def forward(self, profile: Tensor, length: Tensor) -> Tensor:
        """[B, P, U] -> [B, P, width]"""
        return self.layer(profile if self.profile_width else (0 * length).unsqueeze(2).to(profile.dtype))


class InterestHead(nn.Module):
    """A network over the profile, the candidate q and the interest s. With `products` it also reads
    `(taste + lift(s)) * q`, whose sum goes straight to the logit: a network learns inner products poorly."""

    def __init__(self, width: int, state_width: int, layers: Sequence[int], products: bool) -> None:
        super().__init__()
        self.candidate = nn.Linear(width, layers[0], bias=False)
        self.interest = nn.Linear(state_width, layers[0], bias=False)
        self.tower = Tower(layers)
        if products:
            self.lift = nn.Linear(state_width, width, bias=False)
            self.product = nn.Linear(width, layers[0], bias=False)

    def forward(
        self,
        candidates: Tensor,
        bias: Tensor,
        interest: Tensor | None = None,
        summary: Tensor | None = None,
        taste: Tensor | None = None,
    ) -> Tensor:
        """candidates: [B, C, D]; bias: [B, P, layers[0]]; taste: [B, P, D] -> [B, C]

        s is `interest`, [B, C, H], or where it does not depend on the candidate `summary`, [B, P, H].
        """
        state = summary if interest is None else interest
        first = self.candidate(candidates) + (self.interest(state) + bias)
        if not hasattr(self, "product"):
            return self.tower(first)
        product = (self.lift(state) + taste) * candidates
        return self.tower(first + self.product(product)) + product.sum(2)


class InnerProductHead(nn.Module):
    """`taste . q`, so that a whole catalogue is one matrix product."""

    def forward(self, candidates: Tensor, taste: Tensor, bias: Tensor) -> Tensor:
        """candidates: [B, C, D]; taste: [B, P, D]; bias: [B, P, 1] -> [B, C]"""
        if taste.shape[1] == 1:
            return (taste @ candidates.transpose(1, 2) + bias).squeeze(1)
        return (taste * candidates).sum(2) + bias.squeeze(2)
