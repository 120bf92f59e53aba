"""What `Model` asks of an engine."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np


class Scored(NamedTuple):
    logits: np.ndarray  # [C]
    attention: np.ndarray | None  # [C, T]; may be None unless asked for


class Engine(ABC):
    name: str
    device: str
    precision = "exact"  # or "fast", which rounds the operands of the largest products to 16-bit integers

    @abstractmethod
    def encode(self, history: np.ndarray, profile: np.ndarray) -> Any:
        """All that depends on the user alone. history: [T, D], T may be 0; profile: [U]."""

    @abstractmethod
    def score(self, state: Any, candidates: np.ndarray, explain: bool) -> Scored:
        """candidates: [C, D], with C from 1 to the tile. Called from several threads at once."""

    @abstractmethod
    def tile(self, steps: int) -> int:
        """The most candidates in one call, for a history of this length. It bounds memory."""

    def for_size(self, steps: int, candidates: int) -> "Engine":
        """The engine that should encode and score a request of this size."""
        return self

    def check_shapes(self) -> None:  # noqa: B027
        """Raise if a size that the bundle's probes do not reach is scored wrongly."""
